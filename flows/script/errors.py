"""What `durable` raises where plain CrewAI has nothing to raise. Each message says what to do next."""

from __future__ import annotations

from crewledger.flows.model.views import Job


class JobStopped(Exception):
    """The job has no result, and the user's code raised nothing that says why: it was cancelled or rejected, say."""

    def __init__(self, message: str, job: Job) -> None:
        super().__init__(message, job)
        self.job = job

    def __str__(self) -> str:
        return str(self.args[0])


class NeedsReview(JobStopped):
    """Going on could repeat something, or give a wrong result, so a person must look first."""


class NeedsAnswer(JobStopped):
    """The job waits for feedback or an approval, and there is no terminal to ask at."""
