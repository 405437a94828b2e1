"""The errors with which a request is refused. A `Refusal` is safe to show to the caller."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)


class Refusal(Exception):
    pass


class UnknownId(Refusal, LookupError):
    """No job, state or crew has this id."""


class Conflict(Refusal):
    """The request does not fit the job as it stands."""


class Forbidden(Refusal):
    """The principal may not do this, or it has been switched off."""


class QueueFull(Refusal):
    """The crew has too many queued jobs. The same request may be sent again later."""


class InvalidRequest(Refusal, ValueError):
    """The request is malformed."""


class TooLarge(InvalidRequest):
    """A value is past its size limit."""


class RegistryError(Refusal):
    """The registry cannot be loaded, or an entry gives neither a crew nor a Flow."""


class UnsupportedCrewAI(Refusal):
    """The installed CrewAI lacks something that a guarantee rests on."""


class Rejected(Exception):
    """Raised by a call that a person has rejected while letting its job go on. The call was not made."""

    def __init__(self, name: str, note: str | None = None) -> None:
        super().__init__(name, note)
        #: The effect's name, and the reason that the person gave.
        self.name, self.note = name, note

    def __str__(self) -> str:
        return f"a person rejected this call of {self.name!r}" + (f": {self.note}" if self.note else "")


class NoRunInScope(Refusal, RuntimeError):
    """An effect was called where it could not be recorded."""


def validated(model: type[Model], value: Any, error: type[Exception] = InvalidRequest) -> Model:
    """`value` as `model`, or an error that names each bad field and quotes no value."""
    try:
        return model.model_validate(value)
    except ValidationError as found:
        problems = (f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in found.errors()[:20])
        raise error("; ".join(problems).encode(errors="replace").decode()) from None
