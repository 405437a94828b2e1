"""Each kind of recorded call: how it is made the first time, and how it is replayed."""
