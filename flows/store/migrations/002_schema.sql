-- From format 1 (release 0.1.0) to format 2.

-- The format that a record was written in, which decides the rules by which it is replayed.
ALTER TABLE journal ADD COLUMN format INTEGER NOT NULL DEFAULT 1;
