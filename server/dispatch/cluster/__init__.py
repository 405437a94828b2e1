"""A node among several. Needs the `cluster` extra; nothing imports this without a database URL."""
