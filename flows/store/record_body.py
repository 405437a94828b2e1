"""What the body of a journal record may hold. It is stored as JSON, so no key may be renamed."""

from __future__ import annotations

from typing import Any

from typing_extensions import TypedDict

from crewledger.receipts.codec import Tree


class StoredError(TypedDict, total=False):
    """An exception, in enough detail to raise it again. A container keeps only its `type`."""

    type: str
    #: The names of its class and of that one's bases, of which replay takes the first that it can find.
    classes: list[str]
    text: str
    traceback: str
    args: Tree
    attributes: dict[str, Tree]
    #: The attributes that could not be stored.
    lost: list[str]
    #: The title and the findings of a pydantic `ValidationError`.
    validation: dict[str, Any]


class TaskDefinition(TypedDict):
    """Digests by which an edit of a task is recognised. `engine.matching.task_edits` makes them."""

    texts: dict[str, str]
    places: dict[str, dict[str, list[str]]]
    context: str


class RecordBody(TypedDict, total=False):
    # How the call is recognised.
    #: A tool's payload, or the texts of a question.
    arguments: Tree
    #: Digests of the credentials and the closure that the call was made with.
    context: dict[str, str]
    #: `Fingerprint.exact` of a prompt, of a task's text or of a kickoff's inputs.
    exact: str | None
    definition: TaskDefinition
    #: Where in a step's source an effect was called, as `engine.calls.call_sites` gives it.
    site: str
    #: A digest of the names that a step's code mentions.
    names: str
    #: The stems of a crew's tasks, in order.
    tasks: list[str]
    #: The stem of a changed call that this record answers, since a person accepted the change.
    accepted_as: str

    # How it ended.
    result: Tree
    #: In place of `result`: why that could not be stored.
    unstorable: str
    error: StoredError
    cancelled: bool
    #: What it changed in memory, as `engine.memory.recording` writes it. A list in format 1.
    writes: Any

    # The user's code.
    #: The fields of its first `Contact`, or of its first unsafe one.
    contact: dict[str, Any]
    resumable: bool
    #: Whether its contact has kept the job in memory during a wait.
    held: bool

    # Effects.
    #: Whether it took effect, or may have.
    happened: bool
    receipt_id: str
    #: Whether its result came from a receipt that an earlier try or another job had left.
    recovered: bool
    #: Whether it is a tool of which nothing was declared, and so is judged by its contact.
    undeclared: bool
    #: If its result is a person's word: when that was given, which shows whether it has been corrected since.
    resolved_at: float
    #: On an undo: the receipt of the effect that it takes back.
    undoes: str
    #: Whether it needs approval.
    gated: bool
    #: Whether a call inside it has waited for approval.
    left_for_approval: bool

    # Model calls.
    provider: str
    usage: dict[str, int]
    #: Left out if the call was free, and None if its cost is unknown.
    cost: float | None
    #: The usage that CrewAI's events reported, where that differs from `usage`.
    reported: dict[str, int]
    #: By the path to each model object: the tokens added to its counters, and the private attributes that it kept.
    models: dict[str, Any]
    #: Whether it was made where `Flow.usage_metrics` does not count it.
    unseen_by_flow: bool

    # Flows, crews, tasks and answers.
    #: A Flow's state before its first step.
    opening: Any
    #: By position, what CrewAI keeps of a crew's tasks for `Crew.replay`.
    task_outputs: dict[str, Any]
    #: A task's position in its crew, or None for one that CrewAI added.
    index: int | None
    #: How long a task took.
    seconds: float
    #: The message of the error, if an agent ran past its `max_execution_time`.
    timed_out: str

    # Waits.
    #: When it is settled with None, if nothing has settled it before.
    expires: float | None
    #: Whether the job failed with the error that this wait raised when its time ran out.
    failed_job: bool
    #: A question's `options` and `default`, for checking an answer that comes while the job does not list it.
    routes: dict[str, Any]
    #: The first and last numbers of the timed waits at one place in the code that ran out in a row.
    timed_wait: list[int]

    # Only in format 1.
    #: The tick at which steps that overlapped were recorded together.
    group: int
    #: A step's changes to the state: before, during and after that overlap.
    parted: list[Any]
    patch: list[Any]
    joined: list[Any]
    #: The path to the part of the state that a step returned.
    held_at: list[Any]
    #: The name of an effect that a thread outside the run called meanwhile.
    stray: str
