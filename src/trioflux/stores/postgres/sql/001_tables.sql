-- Ids and documents are bytea, because text and jsonb cannot hold NUL.
-- owner_key is the SHA-256 of the user's name, which may be too long for an index.

CREATE TABLE trioflux.server (
    schema_version integer NOT NULL,
    timeline text,
    renewed_at timestamptz,
    checked_at timestamptz
);
INSERT INTO trioflux.server (schema_version) VALUES (0);

CREATE TABLE trioflux.leases (node bytea PRIMARY KEY, expires_at timestamptz NOT NULL);
CREATE TABLE trioflux.users (owner_key bytea PRIMARY KEY, quota_bytes bigint NOT NULL);

-- Each append updates last_id. The free space keeps those updates out of the indexes.
CREATE TABLE trioflux.sessions (
    id bytea PRIMARY KEY,
    owner_key bytea NOT NULL,
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    version bytea NOT NULL,
    control_version bytea NOT NULL,
    last_id bigint NOT NULL,
    quota_bytes bigint NOT NULL,
    running_node bytea,
    queue_node bytea,
    -- The frame ids that the latest failover skipped, until the record is next written.
    gap_start bigint,
    gap_end bigint,
    record bytea NOT NULL,
    control bytea NOT NULL
) WITH (fillfactor = 60);
CREATE INDEX ON trioflux.sessions (owner_key, created_at, id);
CREATE INDEX ON trioflux.sessions (owner_key, updated_at, id);
CREATE INDEX ON trioflux.sessions (updated_at, id);
CREATE INDEX ON trioflux.sessions (running_node) WHERE running_node IS NOT NULL;
CREATE INDEX ON trioflux.sessions (queue_node) WHERE queue_node IS NOT NULL;

CREATE TABLE trioflux.turns (
    session_id bytea,
    id bytea,
    first_id bigint NOT NULL,
    last_id bigint,
    -- When its frames expire. Null while it runs, and once they are deleted.
    expires_at float8,
    record bytea NOT NULL,
    PRIMARY KEY (session_id, id)
);
CREATE INDEX ON trioflux.turns (session_id, first_id);
CREATE INDEX ON trioflux.turns (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE trioflux.chunks (
    session_id bytea,
    first_id bigint NOT NULL,
    last_id bigint,
    data bytea NOT NULL,
    PRIMARY KEY (session_id, last_id)
);
CREATE TABLE trioflux.messages (
    session_id bytea,
    index bigint,
    data bytea NOT NULL,
    PRIMARY KEY (session_id, index)
);
CREATE TABLE trioflux.entries (
    session_id bytea,
    key bytea,
    data bytea NOT NULL,
    PRIMARY KEY (session_id, key)
);

CREATE TABLE trioflux.files (
    id bytea PRIMARY KEY,
    owner_key bytea NOT NULL,
    quota_bytes bigint NOT NULL,
    -- Null once a session refers to it.
    expires_at float8,
    record bytea NOT NULL
);
CREATE INDEX ON trioflux.files (owner_key, id);
CREATE INDEX ON trioflux.files (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE trioflux.file_parts (
    file_id bytea,
    index bigint,
    data bytea NOT NULL,
    PRIMARY KEY (file_id, index)
);
CREATE TABLE trioflux.file_references (
    session_id bytea,
    file_id bytea,
    PRIMARY KEY (session_id, file_id)
);
CREATE INDEX ON trioflux.file_references (file_id);
