"""When a job that has met a transient failure is tried again."""

from __future__ import annotations

import random
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from crewledger.flows.model.errors import RegistryError

#: A provider that asks for a longer pause than this is tried again after this long.
LONGEST_RETRY_AFTER = 3600.0
#: A delay is drawn from a range whose end is this many times its start, so that jobs which failed together spread out.
_JITTER = 1.5

_Seconds = Annotated[
    float,
    Field(gt=0, le=365 * 24 * 3600, strict=True),
    BeforeValidator(lambda value: value.total_seconds() if isinstance(value, timedelta) else value),
]


class Retry(BaseModel):
    """Give it to a `Policy`. The defaults last for about an hour, and `max_attempts=1` turns retries off."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: How many attempts in a row may fail without the job getting any further. The first one counts.
    max_attempts: Annotated[int, Field(ge=1, strict=True)] = 22
    #: In seconds, or as a `timedelta`. Each delay is `backoff` times the one before, up to `max_delay`.
    first_delay: _Seconds = 1.0
    max_delay: _Seconds = 300.0
    backoff: Annotated[float, Field(ge=1, le=100, strict=True)] = 2.0

    if not TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                problems = (f"{'.'.join(map(str, problem['loc']))} {problem['msg']}" for problem in error.errors())
                raise RegistryError(f"the retry policy is not valid: {'; '.join(problems)}") from None

    def delay(self, failures: int, retry_after: float | None = None) -> float:
        """The seconds to wait after so many failures in a row. `retry_after` is what the provider asked for."""
        shortest = min(self.first_delay, self.max_delay) if "max_delay" in self.model_fields_set else self.first_delay
        grown = shortest * self.backoff ** min(failures - 1, 150)
        longest = min(grown * _JITTER, max(self.max_delay, shortest))
        own = random.SystemRandom().uniform(max(longest / _JITTER, shortest), longest)
        # Jobs that were all told the same time must not all come back at that time.
        asked = min(retry_after or 0, LONGEST_RETRY_AFTER) * random.SystemRandom().uniform(1, 1.2)
        return max(own, asked)


DEFAULT_RETRY = Retry()
