"""What a job is: its state, its phases, its waits, and the requests and views around it. Nothing here does I/O."""
