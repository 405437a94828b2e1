"""SQLite and PostgreSQL behind one protocol, who owns work in them, and their migrations."""
