"""Whether a call is the one that a record was made for."""
