"""The format of a store. A change needs a new version, and an upgrade from each earlier one."""

APPLICATION_ID = int.from_bytes(b"SAPW")
FORMAT_VERSION = 2
PAGE_BYTES = 1024  # of a new store: text takes whole pages
ROW_BYTES = 512  # what each row is charged for its plain columns and its indexes

# The rows that a `Caller` may see.
SEEN = "(:sees_all OR tenant = :tenant)"

# Ids sort by age. Times are Unix seconds. An `owner` is the server that is at work on the row.
# Whatever a client or a model wrote lies between `lead` and `tail`: see rows.py.
_TABLES = """
CREATE TABLE files (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER,
    purpose TEXT NOT NULL,
    content_bytes INTEGER NOT NULL,
    num_bytes INTEGER NOT NULL,
    lead BLOB NOT NULL,
    filename BLOB NOT NULL,
    tail BLOB NOT NULL
);
CREATE INDEX expiring_files ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    is_finished INTEGER NOT NULL,
    owner TEXT,
    num_bytes INTEGER NOT NULL,
    lead BLOB NOT NULL,
    batch BLOB NOT NULL,
    tail BLOB NOT NULL
);
CREATE INDEX unfinished_batches ON batches (id) WHERE NOT is_finished;
CREATE TABLE results (
    batch_id TEXT NOT NULL,
    line INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    is_error INTEGER NOT NULL,
    num_bytes INTEGER NOT NULL,
    lead BLOB NOT NULL,
    record BLOB NOT NULL,
    tail BLOB NOT NULL,
    PRIMARY KEY (batch_id, line)
);
CREATE TABLE responses (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    previous_id TEXT, -- the row whose conversation this one's items continue
    created_at INTEGER NOT NULL,
    owner TEXT,
    is_deleted INTEGER NOT NULL DEFAULT 0, -- only its items are left, for later rows
    num_items INTEGER NOT NULL, -- in the whole conversation, up to this row's last
    num_outputs INTEGER NOT NULL, -- the last so many of them are the answer
    num_bytes INTEGER NOT NULL,
    lead BLOB NOT NULL,
    items BLOB NOT NULL,
    response BLOB, -- but for its output
    events BLOB, -- null unless it can be streamed again
    tail BLOB NOT NULL
);
CREATE INDEX later_responses ON responses (previous_id) WHERE previous_id IS NOT NULL;
CREATE INDEX expiring_responses ON responses (created_at) WHERE NOT is_deleted;
CREATE TABLE usage (
    budget TEXT NOT NULL,
    tenant TEXT NOT NULL,
    num_bytes INTEGER NOT NULL,
    PRIMARY KEY (budget, tenant)
)
"""
BUDGETS = {"files": "files", "batches": "files", "results": "files", "responses": "responses"}
_CHANGES = {"INSERT": ["+new"], "DELETE": ["-old"], "UPDATE": ["-old", "+new"]}


def _trigger(table: str, event: str) -> str:
    charges = "".join(
        f"INSERT INTO usage VALUES ('{BUDGETS[table]}', {row}.tenant, "
        f"{sign}({row}.num_bytes + {ROW_BYTES})) "
        "ON CONFLICT (budget, tenant) DO UPDATE SET num_bytes = num_bytes + excluded.num_bytes; "
        for sign, row in ((change[0], change[1:]) for change in _CHANGES[event])
    )
    return f"CREATE TRIGGER {table}_{event.lower()} AFTER {event} ON {table} BEGIN {charges}END"


STATEMENTS = (
    *_TABLES.split(";"),
    *(_trigger(table, event) for table in BUDGETS for event in _CHANGES),
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN;
{";".join(STATEMENTS)};
COMMIT;
"""
