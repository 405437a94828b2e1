"""Whether a task is a recorded one whose text, or whose agent's text, has been edited since."""

from __future__ import annotations

from dataclasses import dataclass

from crewledger.flows.engine.matching import literals
from crewledger.flows.engine.scopes.drift import Change
from crewledger.flows.store.record_body import TaskDefinition
from crewledger.flows.store.records import Record


@dataclass(frozen=True)
class CrewTask:
    """A task as its crew has it now."""

    name: str
    index: int
    #: What its prompts are made from, before inputs are filled in, by a label such as "its description".
    texts: dict[str, str]
    #: The outputs of earlier tasks that it is given.
    context: str
    #: The stems of the crew's tasks now, and when the crew was first recorded.
    tasks: list[str]
    earlier_tasks: list[str]

    def definition(self) -> TaskDefinition:
        digests = {label: literals.digest(text) for label, text in self.texts.items()}
        return {"texts": digests, "places": literals.places_of(self.texts), "context": literals.digest(self.context)}

    def find_among(self, unreached: list[Record]) -> Change | None:
        """For a task that no record matches: the record of the task whose position it has, if it may be that one."""
        if rearranged := self._rearranged():
            return Change(rearranged)
        gone = (each for each in unreached if each.key.rpartition(":")[2].partition("#")[0] not in self.tasks)
        records = (each for each in gone if each.kind == "task" and each.body.get("index") == self.index)
        if not (record := next(records, None)):
            return None
        if record.name != self.name or self._shares_nothing_with(record):
            return Change("another task has taken its place")
        return self.compare(record) or Change("its text differs", record)

    def compare(self, record: Record) -> Change | None:
        """None if nothing is known to differ."""
        if not (old := record.body.get("definition")):
            return None
        differing = {
            label: text for label, text in self.texts.items() if literals.digest(text) != old["texts"].get(label)
        }
        if old["context"] != literals.digest(self.context):
            return Change(self._rearranged() or "the output of the tasks before it differs", record)
        if old["texts"].keys() != self.texts.keys():
            return Change("its agents differ", record)
        for label, places in literals.places_of(differing, afresh=True).items() if differing else ():
            if not literals.is_edit(
                old["texts"][label], old["places"][label], literals.digest(differing[label]), places
            ):
                return Change(f"{label} differs, and may hold data", record)
        # A task that has failed is edited to get other answers from it, so it does not keep those that it gave.
        return Change(f"{min(differing)} was edited", record, record.status != "raised") if differing else None

    def _shares_nothing_with(self, record: Record) -> bool:
        old = record.body["definition"]["texts"] if "definition" in record.body else None
        labels = ("its description", "its expected_output", "its agent's role")
        return old is not None and all(literals.digest(self.texts[label]) != old.get(label) for label in labels)

    def _rearranged(self) -> str | None:
        now, before = self.tasks, self.earlier_tasks
        if len(now) != len(before):
            return f"a task was {'inserted' if len(now) > len(before) else 'removed'}"
        if now[self.index] != before[self.index] and (now[self.index] in before or before[self.index] in now):
            return "the order of the tasks has changed"
        return None
