"""What a job can be asked to do. Each operation is a function from a run's scope, its target and input to an output."""
