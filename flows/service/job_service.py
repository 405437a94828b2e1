"""Every command that a person or a program can give. `Runtime`, the command line and the routes only translate.

Each command takes the principal who gives it. It checks that principal's roles and crews and its own arguments, and
the audit trail names the principal for whatever the command changes.
"""

from crewledger.flows.service.commands.amp import Amp
from crewledger.flows.service.commands.bulk import Bulk
from crewledger.flows.service.commands.effects import Effects
from crewledger.flows.service.commands.inbox import Inbox
from crewledger.flows.service.commands.operating import Operating
from crewledger.flows.service.commands.outline import Outlines
from crewledger.flows.service.commands.reading import Reading
from crewledger.flows.service.commands.running import Running
from crewledger.flows.service.commands.scheduling import Scheduling
from crewledger.flows.service.commands.signalling import Signalling
from crewledger.flows.service.commands.undoing import Undoing
from crewledger.flows.service.commands.webhooks import Webhooks


class JobService(
    Bulk,
    Amp,
    Effects,
    Inbox,
    Operating,
    Outlines,
    Reading,
    Running,
    Scheduling,
    Signalling,
    Undoing,
    Webhooks,
):
    """A `job_id` is an action id or a state id. Commands store their change; running a job is up to the caller."""
