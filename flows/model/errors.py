"""The errors with which a request is refused. Their text is safe to show to the caller."""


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


class NoRunInScope(Refusal, RuntimeError):
    """An effect was called where it could not be recorded."""
