"""`test`: run a crew several times, and have a model score the answer of each task."""

from __future__ import annotations

from functools import partial
from statistics import fmean
from typing import Any

from crewai import LLM, Crew
from crewai.utilities.evaluators.crew_evaluator_handler import CrewEvaluator

from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model import gateway_json
from crewledger.flows.operations.items import Item
from crewledger.flows.operations.run import kick_off
from crewledger.flows.operations.work import Work
from crewledger.flows.store.records import Record

Score = dict[str, Any]


def evaluate(work: Work) -> dict[str, Any]:
    work.crew()
    iterations, model = work.input["n_iterations"], work.input["eval_llm"]
    # Built first, so that a model which cannot be had is refused before any tool has run.
    judge = LLM(model=model)
    scores: list[Score] = []
    for index in range(iterations):
        item = Item(work.scope, index)
        scores += item.result(partial(_iterate, work, item, judge))
    by_task: dict[tuple[int, str], list[Score]] = {}
    for score in scores:
        by_task.setdefault((score["task_index"], score["task"]), []).append(score)
    means = [{"task": name, "task_index": index, **_means(each)} for (index, name), each in sorted(by_task.items())]
    summary = {"scores": scores, **_means(scores), "task_means": means}
    return {
        "status": "completed",
        "n_iterations": iterations,
        "eval_llm": model,
        **gateway_json.coerce(summary),
        **work.usage(),
    }


def _iterate(work: Work, item: Item, judge: LLM) -> list[Score]:
    crew: Crew = work.target_for(item.index)
    # CrewAI's own test does not call these either.
    for task in crew.tasks:
        task.callback = None
    kick_off(work, crew, work.input.get("inputs") or {})
    evaluator = CrewEvaluator(crew, judge)
    scores = []
    for record in _finished_tasks(item.scope):
        if output := crew.tasks[record.body["index"] or 0].output:
            evaluator.evaluate(output)
            place = {"iteration": item.index + 1, "task": record.name, "task_index": record.body["index"]}
            score = evaluator.tasks_scores[evaluator.iteration][-1]
            scores.append(place | {"score": score, "seconds": record.body["seconds"]})
    return scores


def _finished_tasks(item: Scope) -> list[Record]:
    children = item.run.journal.children
    kickoff = next(record for record in children[item.key].values() if record.kind == "crew")
    tasks = [record for record in children[kickoff.key].values() if record.body.get("index") is not None]
    return sorted(tasks, key=lambda record: record.body["index"] or 0)


def _means(scores: list[Score]) -> dict[str, float]:
    return {f"mean_{name}": fmean(score[name] for score in scores) for name in ("score", "seconds")}
