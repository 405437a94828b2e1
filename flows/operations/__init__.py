"""What a job can be asked to do. Each operation is a function from its `Work` to an output."""
