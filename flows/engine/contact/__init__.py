"""Contact: whatever leaves the process other than through a recorded call.

`noting` gives each contact to a record, and syncs that first. `sockets`, `files`, `databases` and `drivers` see contact
as it is about to be made. `reach` looks ahead for what they could not see, and `callers` tells whose code is at work.
"""
