"""Judging a job that is interrupted, or about to wait: whether replay can bring it back."""
