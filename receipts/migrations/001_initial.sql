CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE receipts (
    receipt_id   TEXT PRIMARY KEY,
    operation_id TEXT NOT NULL UNIQUE,
    name         TEXT NOT NULL,
    status       TEXT NOT NULL,  -- pending, applied, not_applied, uncertain
    recoverable  INTEGER NOT NULL,
    owner        TEXT,           -- set while pending
    state_id     TEXT,
    action_id    TEXT,
    crew_id      TEXT,
    call_key     TEXT,
    approval_id  TEXT,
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
CREATE INDEX receipts_open ON receipts (receipt_id) WHERE status IN ('pending', 'uncertain');
CREATE INDEX receipts_not_applied ON receipts (receipt_id) WHERE status = 'not_applied';
CREATE INDEX receipts_of_crew ON receipts (crew_id, receipt_id);
CREATE INDEX receipts_of_job ON receipts (state_id) WHERE state_id IS NOT NULL;

-- An attempt whose number is lower than its job's fence may record no intent.
CREATE TABLE fences (state_id TEXT PRIMARY KEY, fence INTEGER NOT NULL);

CREATE TABLE approvals (
    approval_id  TEXT PRIMARY KEY,
    status       TEXT NOT NULL,  -- pending, approved, rejected, expired, withdrawn
    state_id     TEXT NOT NULL,
    action_id    TEXT NOT NULL,
    crew_id      TEXT NOT NULL,
    operation_id TEXT NOT NULL,
    name         TEXT NOT NULL,
    payload_hash TEXT NOT NULL,
    started_by   TEXT NOT NULL,
    created_at   DOUBLE PRECISION NOT NULL,
    expires_at   DOUBLE PRECISION NOT NULL,
    approver     TEXT,
    decided_at   DOUBLE PRECISION,
    nonce        TEXT,           -- set from the approving to the spending
    receipt_id   TEXT,           -- set by the spending
    unheard      INTEGER NOT NULL DEFAULT 0,  -- 1 from an outcome until its job has been told
    note         TEXT,
    payload_json TEXT NOT NULL
);
CREATE UNIQUE INDEX approvals_unspent ON approvals (state_id, operation_id, name, payload_hash)
    WHERE receipt_id IS NULL AND status <> 'withdrawn';
CREATE INDEX approvals_of_job ON approvals (state_id, approval_id);
CREATE INDEX approvals_by_status ON approvals (status, approval_id);
CREATE INDEX approvals_by_expiry ON approvals (status, expires_at) WHERE receipt_id IS NULL;
CREATE INDEX approvals_unheard ON approvals (unheard) WHERE unheard = 1;

-- Both databases have this table, so that an entry is written with the change that it tells of.
CREATE TABLE audit (
    entry_id  TEXT PRIMARY KEY,
    time      DOUBLE PRECISION NOT NULL,
    actor     TEXT NOT NULL,
    action    TEXT NOT NULL,
    action_id TEXT,
    crew_id   TEXT,
    subject   TEXT
);
CREATE INDEX audit_of_job ON audit (action_id, entry_id);
CREATE TRIGGER audit_no_update BEFORE UPDATE ON audit BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
CREATE TRIGGER audit_no_delete BEFORE DELETE ON audit BEGIN SELECT RAISE(ABORT, 'the audit trail is append-only'); END;
