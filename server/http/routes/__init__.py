"""The HTTP routes, one group to a file."""
