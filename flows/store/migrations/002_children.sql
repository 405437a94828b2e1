-- Child jobs.

-- The action id of the job that started this one.
ALTER TABLE jobs ADD COLUMN parent TEXT;
CREATE INDEX jobs_by_parent ON jobs (parent, state_id) WHERE parent IS NOT NULL;

-- Each call of `map`, and each of its inputs. `state_id` is the parent's.
CREATE TABLE maps (state_id TEXT NOT NULL, map_id TEXT NOT NULL, map_json TEXT NOT NULL, PRIMARY KEY (state_id, map_id));
CREATE TABLE map_items (
    state_id  TEXT NOT NULL,
    action_id TEXT NOT NULL,
    map_id    TEXT NOT NULL,
    position  INTEGER NOT NULL,
    status    TEXT NOT NULL,
    item_json TEXT NOT NULL,
    -- The input until the child has started, and its output once it has completed.
    data_json TEXT,
    PRIMARY KEY (state_id, action_id)
);
CREATE INDEX map_items_by_status ON map_items (map_id, status, position);

-- Changes that a parent has yet to act on: to one of its children, or with no child to itself.
CREATE TABLE family_changes (id INTEGER PRIMARY KEY, parent TEXT NOT NULL, child TEXT);
CREATE INDEX family_changes_of_parent ON family_changes (parent, id);
