"""The sidecar: its HTTP API, its workers and the command line. Only the workers import CrewAI."""
