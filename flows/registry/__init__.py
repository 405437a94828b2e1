"""The crews and Flows that jobs can name, and how each job gets its own copy of one."""
