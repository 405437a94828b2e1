"""The formats of the ledger, in numbered files. `db/migrator.py` runs them. Never edit one that was released."""
