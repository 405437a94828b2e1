"""The tree of calls that an attempt is in: finding each call's record, taking turns, limits and stopping."""
