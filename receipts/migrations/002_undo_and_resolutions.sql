ALTER TABLE receipts ADD COLUMN undo_by TEXT;        -- the job that performed it, if that job can undo it
ALTER TABLE receipts ADD COLUMN undo_json TEXT;      -- how that job finds the function that undoes it
ALTER TABLE receipts ADD COLUMN undoes TEXT;         -- on an undo: the receipt of the effect that it takes back
ALTER TABLE receipts ADD COLUMN result_schema TEXT;  -- the JSON Schema of the effect's return annotation
ALTER TABLE receipts ADD COLUMN resolved_by TEXT;    -- set while its outcome is a person's word
CREATE INDEX receipts_undoable ON receipts (undo_by) WHERE undo_by IS NOT NULL;
CREATE UNIQUE INDEX receipts_undos ON receipts (undoes) WHERE undoes IS NOT NULL;

-- An effect that was performed after its resolution has a later updated_at than the audit entry.
UPDATE receipts SET resolved_by = resolutions.actor
FROM (SELECT subject, actor, time FROM audit WHERE action = 'resolved') AS resolutions
WHERE resolutions.subject = receipts.receipt_id AND resolutions.time >= receipts.updated_at;

ALTER TABLE approvals ADD COLUMN call_key TEXT;                        -- the call that asked for it
ALTER TABLE approvals ADD COLUMN continued INTEGER NOT NULL DEFAULT 0; -- 1 if it was rejected and its job went on
DROP INDEX approvals_unspent;
CREATE UNIQUE INDEX approvals_unspent ON approvals (state_id, operation_id, name, payload_hash)
    WHERE receipt_id IS NULL AND status <> 'withdrawn' AND continued = 0;
