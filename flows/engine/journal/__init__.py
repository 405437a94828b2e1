"""The journal of one attempt: its records in memory, and the way that they reach the store."""
