"""The format of a store. A change needs a new version, and an upgrade from each earlier one."""

APPLICATION_ID = int.from_bytes(b"SAPW")
FORMAT_VERSION = 1
ROW_BYTES = 1024  # what each row is charged beyond its content, which also bounds their number

# Ids sort by age. Times are Unix seconds. An `owner` is the server that is at work on the row.
_TABLES = """
CREATE TABLE files (
    id TEXT PRIMARY KEY,
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    num_bytes INTEGER NOT NULL
);
CREATE INDEX expiring_files ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    model TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    is_finished INTEGER NOT NULL DEFAULT 0,
    owner TEXT,
    batch BLOB NOT NULL,
    num_bytes INTEGER NOT NULL
);
CREATE INDEX unfinished_batches ON batches (id) WHERE NOT is_finished;
CREATE TABLE results (
    batch_id TEXT NOT NULL,
    line INTEGER NOT NULL,
    is_error INTEGER NOT NULL,
    num_bytes INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (batch_id, line)
);
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    created_at INTEGER NOT NULL,
    owner TEXT,
    num_bytes INTEGER NOT NULL,
    response BLOB NOT NULL,
    input_items BLOB NOT NULL,
    events BLOB -- null unless it can be streamed again
);
CREATE TABLE usage (budget TEXT PRIMARY KEY, num_bytes INTEGER NOT NULL);
INSERT INTO usage VALUES ('files', 0), ('responses', 0);
"""
_BUDGETS = {"files": "files", "batches": "files", "results": "files", "responses": "responses"}
_CHANGES = {
    "INSERT": f"new.num_bytes + {ROW_BYTES}",
    "DELETE": f"-old.num_bytes - {ROW_BYTES}",
    "UPDATE": "new.num_bytes - old.num_bytes",
}
_TRIGGERS = "".join(
    f"CREATE TRIGGER {table}_{event.lower()} AFTER {event} ON {table} BEGIN "
    f"UPDATE usage SET num_bytes = num_bytes + {change} WHERE budget = '{budget}'; END;\n"
    for table, budget in _BUDGETS.items()
    for event, change in _CHANGES.items()
)

SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
{_TABLES}{_TRIGGERS}
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
