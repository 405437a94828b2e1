"""The job store: Flow state, the job index, events and the journal. Nothing here imports CrewAI."""
