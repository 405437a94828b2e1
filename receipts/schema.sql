CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE receipts (
    receipt_id   TEXT PRIMARY KEY,
    operation_id TEXT NOT NULL UNIQUE,
    name         TEXT NOT NULL,
    status       TEXT NOT NULL,  -- pending, applied, not_applied, uncertain
    recoverable  INTEGER NOT NULL,
    owner        TEXT,           -- set while pending
    state_id     TEXT,
    call_key     TEXT,
    payload_hash TEXT NOT NULL,
    unstorable   TEXT,
    error        TEXT,
    note         TEXT,
    created_at   DOUBLE PRECISION NOT NULL,
    updated_at   DOUBLE PRECISION NOT NULL,
    payload_json TEXT NOT NULL,
    result_json  TEXT,
    writes_json  TEXT            -- what the effect changed in its job's memory
);
CREATE INDEX receipts_unapplied ON receipts (receipt_id) WHERE status <> 'applied';
CREATE INDEX receipts_of_job ON receipts (state_id) WHERE state_id IS NOT NULL;

-- An attempt whose number is lower than its job's fence may record no intent.
CREATE TABLE fences (state_id TEXT PRIMARY KEY, fence INTEGER NOT NULL);
