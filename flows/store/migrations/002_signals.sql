-- The signals that jobs have been sent. `sequence` orders those of one job.
CREATE TABLE signals (
    state_id    TEXT NOT NULL,
    sequence    INTEGER NOT NULL,
    name        TEXT NOT NULL,
    signal_id   TEXT NOT NULL,
    received_at DOUBLE PRECISION NOT NULL,
    -- The wait that it was last given to. It counts as read only if the journal says that this wait returned.
    wait_key    TEXT,
    payload_json TEXT NOT NULL,
    PRIMARY KEY (state_id, sequence)
);
CREATE UNIQUE INDEX signals_by_id ON signals (state_id, signal_id);
