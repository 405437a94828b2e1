"""The job store: Flow state, the job index, events, waits, the outbox and the journal. Nothing here imports CrewAI."""
