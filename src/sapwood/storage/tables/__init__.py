"""The tables of `sapwood generate`, read as people save them and written back with more columns.

A file that cannot be read raises StartupError, which names the line and the fix.
"""
