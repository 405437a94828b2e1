"""Times one contestant in a process of its own, in the working directory.

The arguments are the contestant and its cases, each written `method:repeats[:argument...]`. It prints their costs.
"""

from __future__ import annotations

import json
import sqlite3
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict

from crewai_core.printer import set_suppress_console_output

from benchmarks.bench import Cost, expect
from benchmarks.load import new_id
from benchmarks.report import US

#: Does the work once. It may return the seconds of the part that counts.
Once = Callable[[], float | None]


def _ballast(size: int) -> list[dict[str, Any]]:
    """State of about `size` bytes as JSON, in records of 1 KB."""
    return [{"number": number, "text": f"{number:04} " * 195} for number in range(size // 1000)]


def _counting_flow(steps: int, size: int) -> Any:
    """One step to start, then a loop of two. Each adds one to a counter."""
    from crewai.flow.flow import Flow, listen, or_, router, start
    from pydantic import BaseModel

    class Count(BaseModel):
        count: int = 0
        ballast: list[dict[str, Any]] = []

    def define(decorate: Callable[[type], type] = lambda kind: kind) -> type:
        @decorate
        class Counting(Flow[Count]):
            # Nobody is timed opening a memory that the Flow does not use.
            _skip_auto_memory = True

            @start()
            def begin(self) -> None:
                self.state.ballast, self.state.count = _ballast(size), 1

            @listen(or_(begin, "again"))
            def work(self) -> None:
                self.state.count += 1

            @router(work)
            def decide(self) -> Any:
                self.state.count += 1
                return "again" if self.state.count < steps else str(self.state.count)

        return Counting

    return define


class Ours:
    def flow(self, steps: int, size: int) -> Once:
        from crewledger.flows import Runtime

        runtime = Runtime({"counting": _counting_flow(steps, size)()}, "state")
        return lambda: expect(runtime.start("counting").output["raw"], str(steps))

    def mailing(self, rows: int) -> Once:
        from crewai.flow.flow import Flow, start
        from pydantic import BaseModel

        from crewledger.flows import Runtime, effect

        class Recipient(BaseModel):
            number: int
            tags: list[str] = []
            sent: int = 0

        class Recipients(BaseModel):
            rows: list[Recipient] = []

        @effect
        def send(number: int) -> int:
            return 1

        class Mailing(Flow[Recipients]):
            @start()
            def send_all(self) -> int:
                self.state.rows = [Recipient(number=number) for number in range(rows)]
                for row in self.state.rows:
                    row.sent = send(row.number)
                return sum(row.sent for row in self.state.rows)

        runtime = Runtime({"mailing": Mailing}, "state")
        return lambda: expect(runtime.start("mailing").output["raw"], str(rows))

    def queue(self, items: int) -> Once:
        from crewai.flow.flow import Flow, listen, or_, router, start
        from pydantic import BaseModel

        from crewledger.flows import Runtime

        class Progress(BaseModel):
            waiting: list[int] = []
            seen: set[int] = set()
            results: dict[int, str] = {}

        class Working(Flow[Progress]):
            _skip_auto_memory = True
            max_method_calls: int = items + 1

            @start()
            def begin(self) -> None:
                self.state.waiting = list(range(items))

            @listen(or_(begin, "again"))
            def work(self) -> None:
                item = self.state.waiting.pop(0)
                self.state.seen.add(item)
                self.state.results[item] = f"result {item}"

            @router(work)
            def decide(self) -> Any:
                return "again" if self.state.waiting else str(len(self.state.seen & self.state.results.keys()))

        runtime = Runtime({"working": Working}, "state")
        return lambda: expect(runtime.start("working").output["raw"], str(items))

    def effect(self) -> Once:
        from crewledger.receipts import Ledger

        ledger = Ledger("state/effect-receipts.sqlite3")
        return lambda: expect(ledger.apply_once(key := new_id(), {"cents": 1}, str.upper).result, key.upper())

    def replay(self, calls: int) -> Once:
        from crewai.flow.flow import Flow, start

        from benchmarks.workloads import InstantModel
        from crewledger.flows import Runtime

        asked, outage = [], []

        class Counted(InstantModel):
            def call(self, *args: Any, **kwargs: Any) -> str:
                asked.append(1)
                return super().call(*args, **kwargs)

        class Asking(Flow):
            @start()
            def ask(self) -> int:
                model = Counted(model="instant")
                answers = {model.call([{"role": "user", "content": f"<<w{n} 1 0>>"}]) for n in range(calls)}
                if outage:
                    raise outage.pop()
                return len(answers)

        runtime = Runtime({"asking": Asking}, "state")

        def once() -> float:
            asked.clear()
            outage.append(ConnectionError())
            expect((job := runtime.start("asking")).status, "failed")
            began = time.perf_counter()
            expect((runtime.resume(job.action_id).output["raw"], len(asked)), (str(calls), calls))
            return time.perf_counter() - began

        return once


class NoPersistence:
    def flow(self, steps: int, size: int) -> Once:
        counting = _counting_flow(steps, size)()
        return lambda: expect(counting().kickoff(), str(steps))


class Persist:
    def flow(self, steps: int, size: int) -> Once:
        from crewai.flow.persistence import SQLiteFlowPersistence, persist

        counting = _counting_flow(steps, size)(persist(SQLiteFlowPersistence("./flows.sqlite")))
        return lambda: expect(counting().kickoff(), str(steps))


class Dbos:
    """Its workflow is a plain loop with no CrewAI in it. A step returns only the counter; the state is stored once."""

    def __init__(self) -> None:
        from dbos import DBOS

        DBOS(config={"name": "peer", "system_database_url": "sqlite:///dbos.sqlite", "log_level": "ERROR"})

        @DBOS.step()
        def begin(size: int) -> tuple[int, list[dict[str, Any]]]:
            return 1, _ballast(size)

        @DBOS.step()
        def add_one(count: int) -> int:
            return count + 1

        @DBOS.workflow()
        def counting(steps: int, size: int) -> int:
            count, _ = begin(size)
            while count < steps:
                count = add_one(count)
            return count

        DBOS.launch()
        self._counting = counting

    def flow(self, steps: int, size: int) -> Once:
        return lambda: expect(self._counting(steps, size), steps)

    def mailing(self, rows: int) -> Once:
        return self.flow(rows, 0)

    def effect(self) -> Once:
        """One step, with the cost of its workflow spread over a hundred."""

        def once() -> float:
            began = time.perf_counter()
            expect(self._counting(100, 0), 100)
            return (time.perf_counter() - began) / 100

        return once


class _GraphState(TypedDict):
    count: int
    ballast: list[dict[str, Any]]


class LangGraph:
    def flow(self, steps: int, size: int) -> Once:
        from langgraph.checkpoint.sqlite import SqliteSaver
        from langgraph.graph import END, START, StateGraph

        graph = StateGraph(_GraphState)
        graph.add_node("begin", lambda _: {"count": 1, "ballast": _ballast(size)})
        for node in ("work", "decide"):
            graph.add_node(node, lambda state: {"count": state["count"] + 1})
        for edge in ((START, "begin"), ("begin", "work"), ("work", "decide")):
            graph.add_edge(*edge)
        graph.add_conditional_edges("decide", lambda state: "work" if state["count"] < steps else END)
        app = graph.compile(checkpointer=SqliteSaver(sqlite3.connect("graph.sqlite", check_same_thread=False)))

        def once() -> None:
            config = {"configurable": {"thread_id": new_id()}, "recursion_limit": steps + 1}
            expect(app.invoke({"count": 0, "ballast": []}, config, durability="sync")["count"], steps)

        return once


CONTESTANTS = {US: Ours, "@persist": Persist, "DBOS": Dbos, "LangGraph": LangGraph, "no persistence": NoPersistence}


def _cost(once: Once, repeats: int) -> Cost:
    once()
    times, cpu_times, stored = [], [], _stored_bytes()
    for _ in range(repeats):
        began, cpu = time.perf_counter(), time.process_time()
        times.append(once() or time.perf_counter() - began)
        cpu_times.append(time.process_time() - cpu)
    return Cost(statistics.median(times), statistics.median(cpu_times), (_stored_bytes() - stored) / repeats)


def _stored_bytes() -> int:
    total = 0
    for path in Path().glob("state/*.sqlite3"):
        with closing(sqlite3.connect(path)) as database:
            total += database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]
    return total


def main(name: str, *cases: str) -> None:
    # Nobody is timed drawing panels.
    set_suppress_console_output(True)
    contestant = CONTESTANTS[name]()
    costs = []
    for method, repeats, *arguments in (case.split(":") for case in cases):
        costs.append(_cost(getattr(contestant, method)(*map(int, arguments)), int(repeats)))
    print(json.dumps(costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
