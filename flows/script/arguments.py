"""The arguments of one kickoff. The run gets the caller's own values, and the job stores what identifies them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from crewledger.flows.engine.matching import contents
from crewledger.flows.model import gateway_json
from crewledger.flows.model.errors import InvalidRequest
from crewledger.flows.model.request import MAX_INPUT_BYTES
from crewledger.flows.seams.required.model_identity import attachments_digest
from crewledger.receipts import codec
from crewledger.receipts.codec import FORM, Tree

#: How many values are read from an object that has no stored form.
_MOST_VALUES = 1_000_000


class Arguments:
    def __init__(self, inputs: Mapping[str, Any] | None, **options: Any) -> None:
        """`options` are the kickoff's other keyword arguments."""
        if not isinstance(inputs, Mapping | None):
            raise InvalidRequest(f"inputs must be a dict, not a {type(inputs).__name__}")
        self._inputs = dict(inputs or {})
        self.options = {name: value for name, value in options.items() if value}
        encoder = _Encoder()
        stored: dict[str, Any] = encoder.fields({str(name): value for name, value in self._inputs.items()})
        for name, value in self.options.items():
            stored[f"${name}"] = attachments_digest(value) if name == "input_files" else value
        self._uncopied = encoder.unstorable
        #: The job's input. The same action id with another one is refused.
        self.stored = stored if _fits(stored) else {name: codec.digest(tree) for name, tree in stored.items()}

    def inputs(self) -> dict[str, Any]:
        """A copy for one attempt. A run may change its inputs, and the caller needs them to name the same job again."""
        return copy.deepcopy(self._inputs, {id(value): value for value in self._uncopied})

    def names_that_differ(self, stored: dict[str, Any]) -> list[str]:
        names = self.stored | stored
        return [name.removeprefix("$") for name in names if self.stored.get(name, ...) != stored.get(name, ...)]


class _Encoder(codec.Encoder):
    """A file, or an object that has no stored form, is known by its class and a digest of what it holds."""

    def __init__(self) -> None:
        super().__init__(finite=False, stand_in=self._stand_in)
        self.unstorable: list[Any] = []

    def instance(self, value: Any, kind: type) -> Tree:
        return self._stand_in(value) if _is_file(value) else super().instance(value, kind)

    def _stand_in(self, value: Any) -> Tree:
        self.unstorable.append(value)
        return {FORM: "opaque", "v": f"<{type(value).__name__}>", "digest": _digest(value)}


def _digest(value: Any) -> str | None:
    if _is_file(value):
        return attachments_digest({"": value})
    try:
        return contents.Reader(_MOST_VALUES, thorough=True).digest(value, None)
    except contents.Unknowable:
        return None


def _is_file(value: Any) -> bool:
    return str(type(value).__module__).startswith("crewai_files.")


def _fits(stored: dict[str, Any]) -> bool:
    try:
        gateway_json.require_json(stored, "inputs")
    except InvalidRequest:
        return False
    return gateway_json.size(stored) <= MAX_INPUT_BYTES
