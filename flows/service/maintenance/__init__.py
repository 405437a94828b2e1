"""Looking after a store: backup, retention, and the import of the reference sidecar's journal."""
