"""CrewAI AMP's API, with /crews/{crew_id} as each crew's base URL. A kickoff is a job, and its id is the action id."""

from __future__ import annotations

import uuid
from typing import Any

from aiohttp import web

from crewledger.flows.model.amp import task_id_of
from crewledger.flows.model.crew_description import CrewDescription, CrewInputs
from crewledger.flows.model.errors import Conflict, InvalidRequest, UnknownId
from crewledger.flows.model.job import JobState
from crewledger.flows.model.principal import ANY_ROLE, CALLERS, CALLERS_AND_OPERATORS
from crewledger.flows.model.request import Request
from crewledger.flows.service.job_service import JobService
from crewledger.flows.store.task_results import TaskResult
from crewledger.server.http.access import ask, principal
from crewledger.server.http.amp_errors import MissingInputs
from crewledger.server.http.amp_messages import (
    AmpResult,
    AmpResumeBody,
    AmpTask,
    KickedOff,
    KickoffBody,
    KickoffStatus,
    Progress,
    Resumed,
)
from crewledger.server.http.context import CONTEXT
from crewledger.server.http.messages import Refused, reply
from crewledger.server.http.routing import Routes

routes = Routes()

_KICKOFF_IDS = uuid.UUID("5f0c1f0e-6d0b-4b53-9a53-3c1f1f7be1a4")
_TRY_AGAIN = "This answer was not approved. Do the task again, and do it better."


@routes.get("/crews/{crew_id}/inputs", roles=ANY_ROLE, response=CrewInputs)
async def amp_inputs(request: web.Request) -> CrewInputs:
    """The names of a crew's inputs."""
    if not (crew := await _describe(request)):
        raise Refused(503, "the crew could not be built outside a job, so its input names are unknown")
    return CrewInputs(inputs=crew.inputs, required=crew.required)


@routes.post(
    "/crews/{crew_id}/kickoff",
    roles=CALLERS,
    body=KickoffBody,
    response=KickedOff,
    headers={"Idempotency-Key": "With the same key, the same request to this crew gets the same kickoff."},
)
async def amp_kickoff(request: web.Request, body: KickoffBody) -> KickedOff:
    """Start a job, and answer once it is stored."""
    crew_id, crew = request.match_info["crew_id"], await _describe(request)
    if missing := [name for name in (crew.required if crew else ()) if name not in body.inputs]:
        raise MissingInputs(missing)
    key = request.headers.get("Idempotency-Key", "").strip()
    action_id = str(uuid.uuid5(_KICKOFF_IDS, ascii([crew_id, key])) if key else uuid.uuid4())
    # The API has no field for a timeout, so a kickoff has none.
    wanted = Request(crew_id, action_id, body.inputs, clock="executing", attended=False, amp_hooks=body.hooks())
    request.app[CONTEXT].dispatch_if_queued(await ask(request, JobService.admit, wanted))
    return KickedOff(kickoff_id=action_id)


@routes.get("/crews/{crew_id}/status/{action_id}", roles=ANY_ROLE, response=KickoffStatus)
async def amp_status(request: web.Request) -> web.Response:
    """How far a kickoff has come, or its result."""
    job = await _kickoff(request, request.match_info["action_id"])
    if job.status == "running":
        status = await _running(request, job)
    elif job.status == "completed":
        status = _completed(job, await ask(request, JobService.tasks, job))
    else:
        error = f"{job.error.type}: {job.error.message}" if job.error else "the job was cancelled"
        status = KickoffStatus(status="error", state="FAILED", error=error, execution_time=_seconds(job))
    return reply(status.model_dump(exclude_unset=True))


@routes.post("/crews/{crew_id}/resume", roles=CALLERS_AND_OPERATORS, body=AmpResumeBody, response=Resumed)
async def amp_resume(request: web.Request, body: AmpResumeBody) -> Resumed:
    """Accept the answer of a task that waits for a person, or have the task done again with their feedback."""
    context, job = request.app[CONTEXT], await _kickoff(request, body.execution_id)
    question = _question(job, body.task_id)
    feedback, outcome = _answer(question, body)
    comment = "" if feedback == body.human_feedback else body.human_feedback
    try:
        job = await ask(
            request, JobService.resume_kickoff, job.action_id, question["request_id"], feedback, comment, body.urls()
        )
    except Conflict as error:
        raise InvalidRequest(str(error)) from None
    context.changes.notify(job.action_id)
    # A held job is executing again, and needs a slot.
    if job.phase in ("queued", "executing"):
        context.dispatcher.submit(job.action_id)
    return outcome


async def _describe(request: web.Request) -> CrewDescription | None:
    context, crew_id = request.app[CONTEXT], request.match_info["crew_id"]
    context.service.offer.require_crew(principal(request), crew_id)
    return await context.describe(crew_id)


async def _kickoff(request: web.Request, action_id: str) -> JobState:
    job = await ask(request, JobService.get, action_id)
    if job.crew_id != request.match_info["crew_id"] or job.operation != "run":
        raise UnknownId(f"no job has the id {action_id[:300]!r}")
    return job


async def _running(request: web.Request, job: JobState) -> KickoffStatus:
    context, tasks = request.app[CONTEXT], await ask(request, JobService.tasks, job)
    crew = await context.describe(job.crew_id) if job.crew_id in context.crews else None
    waits = [wait.view() for wait in job.waiting_for]
    return KickoffStatus(
        status="running",
        state="RUNNING",
        current_task=next((task.name for task in reversed(tasks) if not task.output), ""),
        progress=Progress(
            completed_tasks=sum(bool(task.output) for task in tasks),
            total_tasks=max(len(tasks), (crew.task_count or 0) if crew else 0),
        ),
        waiting_for=[wait | {"task_id": task_id_of(wait)} if wait["kind"] == "feedback" else wait for wait in waits],
    )


def _completed(job: JobState, tasks: list[TaskResult]) -> KickoffStatus:
    if job.output is None:
        raise UnknownId(f"job {job.action_id!r} has completed, and its result was {job.content_removed}")
    done = [
        AmpTask(task_id=task_id, output=output["raw"], agent=output["agent"], execution_time=seconds)
        for task_id, _, output, seconds in tasks
        if output
    ]
    result = AmpResult(output=job.output.get("raw", ""), tasks=done)
    return KickoffStatus(status="completed", state="SUCCESS", result=result, execution_time=_seconds(job))


def _seconds(job: JobState) -> float:
    return job.finished_at - job.started_at if job.finished_at and job.started_at else 0.0


def _question(job: JobState, task_id: str) -> dict[str, Any]:
    """An approval of an effect is no question, so no resume can give one."""
    questions = [wait.view() for wait in job.waiting_for if wait.kind == "feedback"]
    if not questions:
        raise InvalidRequest(f"execution {job.action_id!r} is not paused for feedback; its phase is {job.phase}")
    names = ("request_id", "task_id", "task_name", "step")
    found = [question for question in questions if task_id in map(question.get, names)]
    if not found:
        raise UnknownId(f"no such task waits for feedback; these do: {', '.join(map(task_id_of, questions))}")
    if len(found) > 1:
        raise InvalidRequest(f"that fits several questions; name one of {', '.join(q['request_id'] for q in found)}")
    return found[0]


def _answer(question: dict[str, Any], body: AmpResumeBody) -> tuple[str, Resumed]:
    """To a task under review, CrewAI takes any text as a request for another answer, and no text as consent."""
    text = body.human_feedback
    if question.get("task_id") and question.get("output") is not None:
        if body.is_approve:
            return "", Resumed(status="resumed", message="The answer is accepted as it is.")
        return text if text.strip() else _TRY_AGAIN, Resumed(status="retrying", message="The task is done again.")
    if not body.is_approve and not text.strip():
        raise InvalidRequest("this question reads only human_feedback, and could take an empty one for consent")
    return text, Resumed(status="resumed", message="The feedback is passed on.")
