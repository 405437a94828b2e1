"""The formats of the job store, in numbered files. Never edit one that was released."""
