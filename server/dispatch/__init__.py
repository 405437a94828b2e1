"""Gets queued jobs run: the queue, the supervisor of each attempt, the worker processes, and pruning."""
