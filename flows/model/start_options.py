"""What a start may carry beside its input: when and in what order the job runs, and how it is found and reported."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, StrictInt, StringConstraints
from typing_extensions import TypedDict

from crewledger.flows.model.errors import validated

MAX_TAGS = 32
MAX_PRIORITY = 1_000_000


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("must be a time from 1970 to 9998")
    return moment.astimezone(timezone.utc)


#: A time with its zone. Bodies are read strictly, but JSON has only text for a time.
Moment = Annotated[AwareDatetime, Field(strict=False), AfterValidator(_in_utc)]
Label = Annotated[str, StringConstraints(strict=True, min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
#: A filter names a tag as `name=value`, so a name holds no equals sign.
TagName = Annotated[str, StringConstraints(strict=True, min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f=]*$")]
TagValue = Annotated[str, StringConstraints(strict=True, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
Tags = Annotated[dict[TagName, TagValue], Field(max_length=MAX_TAGS)]


class StartOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    start_at: Moment | None = None
    #: Higher goes first.
    priority: Annotated[StrictInt, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    concurrency_key: Label | None = None
    tags: Tags = Field(default_factory=dict)
    session_id: Label | None = None
    callback_url: Annotated[str, StringConstraints(strict=True, max_length=2048, pattern=r"^[!-~]+$")] | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> StartOptions:
        """None leaves an option at its default. Bad ones raise `InvalidRequest`."""
        return validated(StartOptions, {name: value for name, value in given.items() if value is not None})

    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)


class StartKeywords(TypedDict, total=False):
    """`StartOptions` as the keyword arguments of a method."""

    start_at: datetime | None
    priority: int | None
    concurrency_key: str | None
    tags: dict[str, str] | None
    session_id: str | None
    callback_url: str | None
