"""The commands of `JobService`, one group to a file."""
