"""The tokens of each model call, and what a call leaves on model objects and Flows besides its answer."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from crewai import Flow
from crewai.flow.flow_context import current_flow_id
from crewai.llms.base_llm import BaseLLM
from crewai.types.usage_metrics import UsageMetrics

from crewledger.flows.engine.calls import outcomes
from crewledger.flows.engine.calls.models import ModelCall
from crewledger.flows.engine.journal.index import Journal
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model.views import Usage
from crewledger.flows.seams.patching import around, around_overrides, require_private
from crewledger.flows.store.record_body import RecordBody
from crewledger.flows.store.records import Record
from crewledger.receipts import codec
from crewledger.receipts.support.procedure import Procedure

#: What provider classes keep of one call to send with the next.
KEPT = ("_previous_thinking_blocks", "_last_response_id", "_last_reasoning_items")

#: Held while a model's counters change, so that the change can be attributed to one call.
_lock = threading.RLock()
_counting: ContextVar[bool] = ContextVar("crewledger_counting", default=False)
_custom_meters: WeakSet[Meter] = WeakSet()


def install() -> None:
    require_private(BaseLLM, "_token_usage")
    require_private(Flow, "_aggregated_usage_metrics", "_usage_metrics_lock", "_flow_match_id")
    around_overrides(BaseLLM, ("_track_token_usage_internal",), _count)
    around(BaseLLM, "_track_token_usage_internal", _count, always=True)
    outcomes.after_replay.append(_add_to_flows)


def is_provider_class(llm: Any) -> bool:
    return any(f"{kind.__module__}.".startswith(("crewai.llms.providers.", "crewai.llm.")) for kind in _classes(llm))


def provider_of(llm: Any) -> str:
    return str(getattr(llm, "provider", "") or "")


class Meter:
    """Follows one call of a model object."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._reported: Counter[str] = Counter()
        #: A custom model may keep only totals. This is the part of its totals that belongs to other calls.
        self._claimed: Counter[str] | None = None
        if not is_provider_class(llm) and _private(llm):
            with _lock:
                self._claimed = _totals(llm)
                _custom_meters.add(self)

    def hear(self, usage: dict[str, Any] | None) -> None:
        """What CrewAI's events report is not always what the model counts."""
        self._reported.update(dict(UsageMetrics.from_provider_dict(usage) or ()))

    def conclude(self, call: ModelCall) -> RecordBody:
        """Extra fields for the call's record, where the model's counters or events differ from the call's usage."""
        with _lock:
            _custom_meters.discard(self)
            if self._claimed is not None and not call.usage:
                _claim(call, self._llm, _totals(self._llm) - self._claimed)
        usage, models = +call.usage, {}
        for path, model in _models(self._llm):
            private = _private(model)
            kept = {name: codec.encode(private[name], stand_in=str) for name in KEPT if private.get(name)}
            counted = call.usage_by_counters.pop(id(private.get("_token_usage")), None)
            if left := ({"usage": dict(counted)} if counted else {}) | ({"kept": kept} if kept else {}):
                models[path] = left
        extras: RecordBody = {} if models == {"": {"usage": usage}} else {"models": models}
        if +self._reported != usage:
            extras["reported"] = +self._reported
        if any(flow._flow_match_id != current_flow_id.get() for flow in _flows(call)):
            # A thread that was started without the Flow's context.
            extras["unseen_by_flow"] = True
        return extras


def reported(record: Record) -> dict[str, int]:
    """The usage in the events of a model call."""
    usage: dict[str, int] = record.body.get("reported", record.body.get("usage", {}))
    return usage


def restore(llm: Any, record: Record) -> None:
    """Leave the model's counters and its conversation as the recorded call left them."""
    left = record.body.get("models", {"": record.body})
    if "_responses_delegate" in left and hasattr(llm, "_get_responses_delegate"):
        llm._get_responses_delegate()
    for path, model in _models(llm):
        if path in left and _private(model):
            usage = left[path].get("usage", {})
            with _lock:
                for name, count in usage.items():
                    model._token_usage[name] = model._token_usage.get(name, 0) + count
                _claim(None, model, usage)
            for name, tree in left[path].get("kept", {}).items():
                setattr(model, name, codec.decode(tree))


def _count(scope: Scope | None, original: Callable[..., Any], llm: Any, /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """Each provider reads usage in its own way, so what counts is how far it moves the model's counters."""
    yield from ()
    if _counting.get():
        return original(llm, *args, **kwargs)
    with _lock:
        counters = _private(llm).get("_token_usage", {})
        before, token = Counter(counters), _counting.set(True)
        try:
            result = original(llm, *args, **kwargs)
        finally:
            _counting.reset(token)
        counts = {name: count for name, count in (Counter(counters) - before).items() if name in Usage.model_fields}
        _claim(scope if isinstance(scope, ModelCall) else None, llm, counts)
    if scope and not isinstance(scope, ModelCall):
        with scope.run.lock:
            scope.run.limits.charge(str(llm.model), provider_of(llm), counts)
    return result


def _claim(call: ModelCall | None, llm: Any, counts: Mapping[str, int]) -> None:
    if call:
        call.usage.update(counts)
        call.usage_by_counters.setdefault(id(_private(llm).get("_token_usage")), Counter()).update(counts)
    for meter in _custom_meters:
        if meter._claimed is not None and _totals_owner(meter._llm) is _totals_owner(llm):
            meter._claimed.update(counts)


def _totals(llm: Any) -> Counter[str]:
    summary = llm.get_token_usage_summary()
    return Counter({name: getattr(summary, name, 0) for name in Usage.model_fields})


def _totals_owner(llm: Any) -> Any:
    """The copies that CrewAI makes of a model share its counters."""
    inherited = type(llm).get_token_usage_summary is BaseLLM.get_token_usage_summary
    return _private(llm).get("_token_usage") if inherited else llm


def _models(llm: Any) -> Iterator[tuple[str, Any]]:
    """The model, and those that it holds and may hand a call on to."""
    yield "", llm
    for name, value in (vars(llm) | _private(llm)).items():
        if BaseLLM in _classes(value):
            yield name, value
        elif type(value) in (list, tuple):
            yield from ((f"{name}.{index}", each) for index, each in enumerate(value) if BaseLLM in _classes(each))


def _classes(value: Any) -> tuple[type, ...]:
    return type(value).__mro__


def _private(llm: Any) -> dict[str, Any]:
    # A model that never ran BaseLLM's constructor has none.
    return getattr(llm, "__pydantic_private__", None) or {}


def _flows(scope: Scope) -> list[Any]:
    flows = {id(outer.subject): outer.subject for outer in scope.lineage() if outer.kind == "flow"}
    return list(flows.values())


def _add_to_flows(scope: Scope, record: Record) -> None:
    """Replayed work emits no events, so the Flows around it are given its tokens here."""
    if (flows := _flows(scope)) and (usage := _flow_usage(scope.run.journal, record)):
        for flow in flows:
            with flow._usage_metrics_lock:
                flow._aggregated_usage_metrics.add_usage_metrics(UsageMetrics(**usage))


def _flow_usage(journal: Journal, record: Record) -> Counter[str]:
    own = reported(record) if record.kind == "model" and "unseen_by_flow" not in record.body else {}
    children = list(journal.children.get(record.key, {}).values())
    return sum((_flow_usage(journal, child) for child in children), Counter(own))
