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
