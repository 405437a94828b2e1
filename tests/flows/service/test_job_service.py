"""`JobService` checks the principal itself, so no adapter can forget to."""

import pytest

from crewledger.flows.model.errors import Forbidden, UnknownId
from crewledger.flows.model.principal import ROLES, Principal
from crewledger.flows.model.request import Request
from crewledger.flows.service.commands.running import NotYetStopped
from crewledger.flows.service.job_service import JobService
from crewledger.receipts.support.procedure import drive

ADA = Principal(name="ada", roles=ROLES)
OUTSIDER = Principal(name="otto", roles=ROLES, crews=("another",))


def cancel(service, who, action_id, seconds=0, wait=lambda: None):
    return drive(service.cancel(who, action_id, None, seconds=seconds, wait=wait))


@pytest.mark.parametrize("name", [name for name in dir(JobService) if not name.startswith("_")])
def test_every_command_needs_a_role(name):
    with pytest.raises(Forbidden, match="role"):
        getattr(JobService(None), name)(Principal(name="nobody", roles=()))


def test_another_crews_job_is_refused_as_one_that_does_not_exist(connect):
    service = JobService(jobs := connect())
    job = service.admit(ADA, Request("crew", "job"))
    commands = [service.get, service.find, service.resume, service.fork, service.archive, service.erase]
    commands += [lambda *given: service.answer(*given, "yes"), lambda *given: cancel(service, *given)]
    for command in commands:
        refusals = set()
        for job_id in ("job", job.id, "missing"):
            with pytest.raises(UnknownId) as refusal:
                command(OUTSIDER, job_id)
            refusals.add(str(refusal.value).replace(repr(job_id), ""))
        assert len(refusals) == 1
    assert service.jobs(OUTSIDER).jobs == service.audit(OUTSIDER).entries == []
    assert jobs.states.get("job") == job


def test_a_cancel_waits_for_the_work_to_stop_and_is_audited_under_its_principal(connect):
    service = JobService(jobs := connect())
    service.admit(Principal(name="carl", roles=("caller",)), Request("crew", "job"))
    owner = jobs.database.owners.take()
    jobs.claim("job", owner.token)
    with pytest.raises(NotYetStopped) as refusal:
        cancel(service, ADA, "job")
    assert refusal.value.job.phase == "cancelling"

    assert cancel(service, ADA, "job", 60, lambda: jobs.finish_stop("job", cut_off=False)).status == "cancelled"
    assert [(e.actor, e.action) for e in service.audit(ADA).entries] == [("ada", "cancelled"), ("carl", "started")]
    owner.end()


def test_a_token_cannot_decide_under_another_name(connect):
    with pytest.raises(Forbidden, match="its own name"):
        JobService(connect()).decide(ADA, "appr_1", "approved", "hash", approver="grace")
