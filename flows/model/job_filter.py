"""Which jobs or receipts a listing, or a command on many jobs, is about. All the parts of a filter must match."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, WithJsonSchema
from typing_extensions import Self, TypedDict

from crewledger.flows.model.errors import validated
from crewledger.flows.model.failure_classes import FailureClass
from crewledger.flows.model.phases import Phase, Status
from crewledger.flows.model.start_options import Label, Moment, Tags
from crewledger.receipts.receipt import Status as ReceiptStatus

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _counted_back(value: Any) -> Any:
    if isinstance(value, str) and (age := re.fullmatch(r"(\d{1,5})([smhd])", value.strip())):
        value = timedelta(**{_UNITS[age[2]]: int(age[1])})
    if not isinstance(value, timedelta):
        return value
    now = datetime.now(timezone.utc)
    if not timedelta() <= value < timedelta(seconds=now.timestamp()):
        raise ValueError("an age must not be negative, or reach back before 1970")
    return now - value


def _with_zone(value: Any) -> Any:
    """A date alone is its start in UTC. The + of a zone that was not escaped in a URL has become a space."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        return f"{value}T00:00:00Z"
    return re.sub(r"(?<=T)([\d:.]+) (\d\d:?\d\d)$", r"\1+\2", value)


def _from_pairs(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        return value
    pairs = [value] if isinstance(value, str) else value
    if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
        raise ValueError("write a tag as name=value")
    tags = dict(pair.split("=", 1) for pair in pairs)
    if len(tags) < len(set(pairs)):
        raise ValueError("a tag has one value, so give each name once")
    return tags


#: A time, or how long ago: a timedelta, or text such as "90s", "15m", "2h" or "7d".
TimeOrAge = Annotated[
    Moment, BeforeValidator(_with_zone), BeforeValidator(_counted_back), WithJsonSchema({"type": "string"})
]
TagPairs = Annotated[Tags, BeforeValidator(_from_pairs), WithJsonSchema({"type": "array", "items": {"type": "string"}})]


class Filter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    crew_id: Label | None = None
    #: A query names each as `tag=name=value`.
    tags: TagPairs = Field(default_factory=dict, validation_alias=AliasChoices("tag", "tags"))
    #: These two bound the time of creation.
    since: TimeOrAge | None = None
    until: TimeOrAge | None = None
    #: Text that is part of an id, a tag, an input or a payload.
    search: (
        Annotated[str, StringConstraints(strict=True, strip_whitespace=True, min_length=1, max_length=256)] | None
    ) = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """None leaves a part out. A bad or unknown one raises `InvalidRequest`."""
        return validated(cls, {name: value for name, value in given.items() if value is not None})

    def as_query(self) -> dict[str, Any]:
        """The parts that are set, as the parameters of a URL. It is empty for a filter that matches everything."""
        parts = self.model_dump(mode="json", exclude_defaults=True, exclude={"tags"})
        return parts | ({"tag": [f"{name}={value}" for name, value in self.tags.items()]} if self.tags else {})


class JobFilter(Filter):
    status: Status | None = None
    phase: Phase | None = None
    version: Label | None = None
    #: The action id of the job whose children they are.
    parent: Label | None = None
    session_id: Label | None = None
    #: Only failed jobs have one.
    failure_class: FailureClass | None = None
    ended_since: TimeOrAge | None = None


class ReceiptFilter(Filter):
    status: ReceiptStatus | None = None
    action_id: Label | None = None


class _Keywords(TypedDict, total=False):
    crew_id: str | None
    tags: dict[str, str] | None
    since: datetime | timedelta | str | None
    until: datetime | timedelta | str | None
    search: str | None


class JobKeywords(_Keywords, total=False):
    """`JobFilter` as the keyword arguments of a method."""

    status: Status | None
    phase: Phase | None
    version: str | None
    parent: str | None
    session_id: str | None
    failure_class: FailureClass | None
    ended_since: datetime | timedelta | str | None


class ReceiptKeywords(_Keywords, total=False):
    """`ReceiptFilter` as the keyword arguments of a method."""

    status: ReceiptStatus | None
    action_id: str | None
