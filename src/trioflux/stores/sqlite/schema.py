"""The SQLite store's tables.

Each `record`, `control` and `message` is JSON: see `core/records.py`. The other columns of
`sessions` copy fields of its two documents, for the indexes and so that a write decodes no JSON.
An integer `key` is a session's or file's number shifted left by `KEY_BITS`, plus a frame id or an
index, so related rows are adjacent. For `journal`, see `frames.py`. The `deleted_*` tables list
the numbers whose rows are not all purged yet. A file's `expires_at` is null once it is referenced.
"""

import sqlite3

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"tflx")

KEY_BITS = 32
LAST_KEY = (1 << KEY_BITS) - 1

# A deleted session's or file's number is not reused while its rows remain.
_NEXT_NUMBER = """1 + max(
    (SELECT coalesce(max(number), 0) FROM {0}), (SELECT coalesce(max(number), 0) FROM deleted_{0})
)"""
NEXT_SESSION_NUMBER = _NEXT_NUMBER.format("sessions")
NEXT_FILE_NUMBER = _NEXT_NUMBER.format("files")

_TABLES_FROM_FORMAT_1 = """
CREATE TABLE turns (
    key INTEGER PRIMARY KEY, session INTEGER NOT NULL, id TEXT NOT NULL,
    expires_at REAL, record BLOB NOT NULL, UNIQUE (session, id)
);
CREATE INDEX turns_with_frames ON turns (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE messages (key INTEGER PRIMARY KEY, message BLOB NOT NULL);
CREATE TABLE chunks (key INTEGER PRIMARY KEY, first_id INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE journal (row INTEGER PRIMARY KEY, entries BLOB NOT NULL);
"""
TABLES_FROM_FORMAT_2 = """
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT,
    created_at REAL NOT NULL, updated_at REAL NOT NULL,
    version TEXT NOT NULL, control_version TEXT NOT NULL,
    last_id INTEGER NOT NULL, message_count INTEGER NOT NULL,
    turn_id TEXT, running_node TEXT, queue_node TEXT, quota_bytes INTEGER NOT NULL,
    record BLOB NOT NULL, control BLOB NOT NULL
);
CREATE INDEX sessions_by_owner_and_creation ON sessions (owner, created_at, id);
CREATE INDEX sessions_by_owner_and_update ON sessions (owner, updated_at, id);
CREATE INDEX sessions_by_update ON sessions (updated_at, id);
CREATE INDEX active_sessions ON sessions (number)
    WHERE running_node IS NOT NULL OR queue_node IS NOT NULL;
CREATE TABLE entries (
    session INTEGER, key TEXT, value BLOB NOT NULL, PRIMARY KEY (session, key)
) WITHOUT ROWID;
CREATE TABLE files (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT,
    expires_at REAL, quota_bytes INTEGER NOT NULL, record BLOB NOT NULL
);
CREATE INDEX files_by_owner ON files (owner, id);
CREATE INDEX unreferenced_files ON files (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE file_parts (key INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE file_references (
    session INTEGER, file INTEGER, PRIMARY KEY (session, file)
) WITHOUT ROWID;
CREATE INDEX file_references_by_file ON file_references (file);
CREATE TABLE owners (owner TEXT PRIMARY KEY, quota_bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE deleted_sessions (number INTEGER PRIMARY KEY);
CREATE TABLE deleted_files (number INTEGER PRIMARY KEY);
"""


def create_schema(db: sqlite3.Connection) -> None:
    """Create the tables in the empty database `db`, in one transaction."""
    db.executescript(f"""BEGIN IMMEDIATE; {_TABLES_FROM_FORMAT_1} {TABLES_FROM_FORMAT_2}
        PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};
        COMMIT;""")
