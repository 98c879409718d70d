-- A store as format version 1 made it. Never edit this: every later release must open it.
PRAGMA auto_vacuum = FULL;
BEGIN;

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
CREATE TRIGGER files_insert AFTER INSERT ON files BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes + 1024 WHERE budget = 'files';
END;
CREATE TRIGGER files_delete AFTER DELETE ON files BEGIN
    UPDATE usage SET num_bytes = num_bytes + -old.num_bytes - 1024 WHERE budget = 'files';
END;
CREATE TRIGGER files_update AFTER UPDATE ON files BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes - old.num_bytes WHERE budget = 'files';
END;
CREATE TRIGGER batches_insert AFTER INSERT ON batches BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes + 1024 WHERE budget = 'files';
END;
CREATE TRIGGER batches_delete AFTER DELETE ON batches BEGIN
    UPDATE usage SET num_bytes = num_bytes + -old.num_bytes - 1024 WHERE budget = 'files';
END;
CREATE TRIGGER batches_update AFTER UPDATE ON batches BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes - old.num_bytes WHERE budget = 'files';
END;
CREATE TRIGGER results_insert AFTER INSERT ON results BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes + 1024 WHERE budget = 'files';
END;
CREATE TRIGGER results_delete AFTER DELETE ON results BEGIN
    UPDATE usage SET num_bytes = num_bytes + -old.num_bytes - 1024 WHERE budget = 'files';
END;
CREATE TRIGGER results_update AFTER UPDATE ON results BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes - old.num_bytes WHERE budget = 'files';
END;
CREATE TRIGGER responses_insert AFTER INSERT ON responses BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes + 1024 WHERE budget = 'responses';
END;
CREATE TRIGGER responses_delete AFTER DELETE ON responses BEGIN
    UPDATE usage SET num_bytes = num_bytes + -old.num_bytes - 1024 WHERE budget = 'responses';
END;
CREATE TRIGGER responses_update AFTER UPDATE ON responses BEGIN
    UPDATE usage SET num_bytes = num_bytes + new.num_bytes - old.num_bytes WHERE budget = 'responses';
END;
PRAGMA application_id = 1396789335;
PRAGMA user_version = 1;
COMMIT;
