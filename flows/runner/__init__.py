"""Runs attempts in this process, for `Runtime` and for the workers of a server."""
