"""What the server and a worker say to each other, as one line of JSON each. A ticket is the number of an attempt."""

from typing import Literal

#: From the server, with a ticket and an action id.
Order = Literal[
    "run",  # Begin the job's next attempt.
    "park",  # The server is shutting down: stop at the next safe point.
    "stop",  # The job was cancelled or has timed out.
    "lend",  # One more item of the batch may execute.
    "go",  # The job that was woken has a slot again.
    "release",  # The held job must leave memory.
    "nudge",  # The job has changed in the store.
]

#: How an attempt stopped taking up a slot. The server finds out "died" and "failed_to_start" by itself.
Ending = Literal[
    "ended",  # The attempt returned.
    "broken",  # It could not write to the store.
    "abandoned",  # It was stopped with only model calls in flight. Comes with the ticket and the attempt's owner.
    "held",  # It stays in memory, waiting for a person.
    "died",  # Its worker is gone.
    "failed_to_start",  # Its worker never became ready.
]

#: From a worker: the first three are about itself, and the others come with a ticket.
Report = Literal[
    "ready",  # With the `CrewPlan` of each entry of the registry.
    "refused",  # With the reason why it cannot run jobs.
    "spent",  # With the reason why it should take no more.
    "events",  # The job has stored new events.
    "borrow",  # A batch asks for one more slot.
    "give_back",  # It has finished with one.
    "throttled",  # The job only waits for a rate limit, and gives up its slot.
    "woken",  # A held or throttled job can go on, and asks for a slot.
    Ending,
]
