"""Figures, and the Markdown that they are printed as."""

from __future__ import annotations

import os
import platform
import re
import sqlite3
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

US = "crewledger"
SERVER, IN_PROCESS, STORED, ALONE = "Through a server", "In one process", "With a full store", "crewledger alone"
GROWTH = "As the work grows"


@dataclass(frozen=True)
class Figure:
    table: str
    work: str
    #: More is better where this ends in "/s", and less everywhere else.
    unit: str
    #: By contestant. The first is the one that the targets are for.
    values: dict[str, float]
    #: How many times better than each of these it should be.
    targets: dict[str, float] = field(default_factory=dict)

    def verdict(self) -> str:
        ours = next(iter(self.values.values()))
        verdicts = []
        for peer, target in self.targets.items():
            if theirs := self.values.get(peer):
                ratio = ours / theirs if self.unit.endswith("/s") else theirs / ours
                verdicts.append(f"{ratio:.2f}x {peer} ({'meets' if ratio >= target else '**misses**'} {target:g}x)")
        return "; ".join(verdicts)


def tables(figures: list[tuple[str, Figure]]) -> str:
    sections = []
    for title in (SERVER, IN_PROCESS, GROWTH, STORED, ALONE):
        if chosen := [(row, figure) for row, figure in figures if figure.table == title]:
            names = list(dict.fromkeys(name for _, figure in chosen for name in figure.values))
            judged = any(figure.verdict() for _, figure in chosen)
            head = ["Row", "Work", "Unit", *names, *["Target"] * judged]
            lines = [head, ["---:" if name in names else "---" for name in head]]
            for row, figure in chosen:
                values = [_number(figure.values[name]) if name in figure.values else "" for name in names]
                lines.append([f"`{row}`", figure.work, figure.unit, *values, *[figure.verdict()] * judged])
            sections.append(f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(sections)


def machine(folder: Path) -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    software = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    for name in ("crewledger", "crewai", "dbos", "langgraph"):
        with suppress(PackageNotFoundError):
            software.append(f"{name} {version(name)}")
    return (
        f"{processor}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}; a synced 4 KiB write takes {_sync_seconds(folder) * 1000:.2f} ms. {', '.join(software)}."
    )


def _sync_seconds(folder: Path) -> float:
    times = []
    with (folder / "sync-probe").open("wb", buffering=0) as file:
        for _ in range(100):
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
