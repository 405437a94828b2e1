"""The `Database` protocol on PostgreSQL. Needs the `cluster` extra; nothing imports this without a database URL."""
