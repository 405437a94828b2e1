"""What the ledger raises, and the one thing that an effect raises to it."""


class NotApplied(Exception):
    """Raised by an effect, or by its `reconcile`, to say that nothing happened."""


class UnknownReceipt(LookupError):
    """No receipt has this id."""


class UnstorableValue(ValueError):
    """A value has no faithful stored form. The message names its place and type."""


class WrongResult(ValueError):
    """The result of a resolution does not fit the effect's return annotation. Nothing has changed."""


class Fenced(Exception):
    """A newer attempt owns the job, so this one may record nothing more."""


class StoreError(Exception):
    """A database could not be read or written. What it acknowledged before is intact."""


class StoreFull(StoreError):
    """The disk has no room for the write."""


class StoreUnavailable(StoreError):
    """The database server cannot be reached for now. A write that ends so may or may not have been stored."""


class IncompatibleStore(StoreError):
    """Stored data is of another version, or one of a pair of databases is missing."""


class ApprovalRequired(Exception):
    """The effect is gated, and no approval of this very call can be spent. Nothing was recorded or performed."""


class ApprovalError(Exception):
    """A decision was refused, and nothing has changed."""


class UnknownApproval(ApprovalError, LookupError):
    """No approval has this id."""


class ApprovalConflict(ApprovalError):
    """The approval has been decided or has expired, or the decision names another payload."""


class SelfApproval(ApprovalError):
    """Whoever started a job may not approve its effects."""
