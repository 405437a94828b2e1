"""The one interface of `Runtime` and `Client`."""

from crewledger.flows.api.bulk import Bulk
from crewledger.flows.api.deciding import Deciding
from crewledger.flows.api.following import Following
from crewledger.flows.api.operating import Operating
from crewledger.flows.api.reading import Reading
from crewledger.flows.api.running import Running
from crewledger.flows.api.scheduling import Scheduling
from crewledger.flows.api.signalling import Signalling
from crewledger.flows.api.undoing import Undoing
from crewledger.flows.api.webhooks import Webhooks


class JobApi(
    Bulk,
    Deciding,
    Following,
    Operating,
    Reading,
    Running,
    Scheduling,
    Signalling,
    Webhooks,
    Undoing,
):
    """A `job_id` is an action id or a state id. Each method has a form for event loops, such as `start_async`.

    A method that makes a job run returns when the job has ended or waits, or with `wait=False` at once.
    """
