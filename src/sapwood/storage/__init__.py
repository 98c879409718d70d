"""Files, batches and responses that outlive a server: SQLite and plain files in one folder.

Every method may block, and any thread may call it. Several servers may share a folder.
"""
