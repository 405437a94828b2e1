-- Webhooks that have yet to arrive. A row is deleted when its receiver accepts it.
CREATE TABLE deliveries (
    id          INTEGER PRIMARY KEY,
    delivery_id TEXT NOT NULL UNIQUE,
    state_id    TEXT NOT NULL,
    action_id   TEXT NOT NULL,
    crew_id     TEXT NOT NULL,
    type        TEXT NOT NULL,
    time        DOUBLE PRECISION NOT NULL,
    -- Both are empty for the server's WEBHOOK_URL, which is read when the webhook is sent.
    origin      TEXT NOT NULL,
    url         TEXT NOT NULL,
    attempts    INTEGER NOT NULL DEFAULT 0,
    due_at      DOUBLE PRECISION,  -- NULL once it has failed for good
    error       TEXT,
    -- NULL for an entry of the outbox, which is found by the job, the type and the time.
    data_json   TEXT
);
CREATE INDEX deliveries_due ON deliveries (due_at, origin, url) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_of_job ON deliveries (state_id, id);

-- One row, once a server has had webhooks: who sends them, and how far the outbox has been queued for WEBHOOK_URL.
CREATE TABLE webhook_sender (
    singleton   TEXT PRIMARY KEY,
    owner       TEXT,
    position    INTEGER NOT NULL DEFAULT 0,
    -- Older entries are passed over. NULL until WEBHOOK_URL is first set.
    skip_before DOUBLE PRECISION,
    turned_off  INTEGER NOT NULL DEFAULT 0
);

-- The webhooks of jobs that were started through CrewAI AMP's API.
CREATE TABLE amp_hooks (state_id TEXT PRIMARY KEY, hooks_json TEXT NOT NULL);

-- What a person said when they accepted an answer through that API. The job is not told.
ALTER TABLE waits ADD COLUMN comment_json TEXT;
