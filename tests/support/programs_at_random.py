"""Small Flows, written from a seed out of the parts that ordinary code has."""

import random
import textwrap

HEAD = """
import collections, functools, io, os, queue, random
from concurrent.futures import ThreadPoolExecutor
from crewai.flow.flow import Flow, and_, listen, start
from crewai.tools import tool
from crewledger.flows.testing import call
from support.ordinary import crew_of, did, effect, pause, paused

CART, SEEN, COUNT = [], set(), 0
NUMBERS, INBOX, DICE = iter(range(999)), queue.Queue(), random.Random(1)


class Ledger:
    opened = 0

    def __init__(self):
        self.lines = collections.defaultdict(list)


@functools.cache
def store():
    return {}


def picture(self):
    state = {name: value for name, value in self.state.items() if name != "id"}
    shared = (CART, sorted(SEEN), COUNT, list(INBOX.queue), store(), Ledger.opened, os.environ.get("MODE"))
    return str((state, dict(self.ledger.lines), self.text.getvalue(), self.last, shared, next(NUMBERS), DICE.random()))


class Program(Flow):
    _skip_auto_memory = True

    def __init__(self):
        super().__init__()
        self.ledger, self.text, self.last = Ledger(), io.StringIO(), []
        self.state.update(rows=[{"n": 0}], total=0)
"""

WRITES = [
    "CART.append({n})",
    "CART[:1] = []",
    "SEEN.add({n} % 5)",
    "globals_count()",
    "Ledger.opened += 1",
    "self.ledger.lines[{n} % 2].append({n})",
    "self.ledger = Ledger()",
    "self.text.write('{n}')",
    "self.state['total'] += {n}",
    "self.state['rows'].insert(0, {{'n': {n}}})",
    "self.state['rows'][-1]['n'] += 1",
    "self.state['rows'] = [*self.state['rows'], {{'n': len(CART)}}]",
    "self.last = self.state['rows']",
    "self.last.append({{'n': {n}}})",
    "self.state['first'] = self.state['rows'][0]",
    "self.state['total'] += int(DICE.random() * 9)",
    "os.environ['MODE'] = '{n}'",
    "did('saw %s %s' % (self.state['total'], CART))",
]
#: These cannot be stored.
LOSSY = ["CART.append(next(NUMBERS))", "INBOX.put({n})", "store()[{n}] = 1"]
COUNTING = """

def globals_count():
    global COUNT
    COUNT += 1
"""


class _Writer:
    def __init__(self, seed):
        self.dice, self.number = random.Random(seed), 0
        self.writes = WRITES + LOSSY * (seed % 2)

    def plain(self):
        self.number += 1
        return self.dice.choice(self.writes).format(n=self.number)

    def body(self, contact):
        lines = [self.plain() for _ in range(self.dice.randint(1, 3))]
        return textwrap.indent("\n".join([*lines, *[f"did('call {self.number}')"] * contact]), "    ")

    def statement(self):
        kind = self.dice.choice(["plain"] * 4 + ["effect", "effect", "crew", "crew", "pool", "contact"])
        if kind == "plain":
            return self.plain()
        if kind == "contact":
            return f"did('step {self.number}')"
        body = self.body(contact=kind != "crew" or self.dice.random() < 0.5)
        name = f"work_{self.number}"
        if kind == "crew":
            turns = f"[call('{name}', n=1), PAUSE_TURN(call('{name}', n=2)), 'Done']"
            return (
                f"@tool('{name}')\ndef {name}(n: int) -> str:\n    'Work.'\n{body}\ncrew_of({turns}, {name}).kickoff()"
            )
        use = (
            f"{name}(1)"
            if kind == "effect"
            else f"with ThreadPoolExecutor(1) as pool:\n    list(pool.map({name}, 'ab'))"
        )
        return f"@effect\ndef {name}(n):\n{body}\n{use}"


def write(seed):
    """The source of a module whose `Program` is disturbed at one place, which is chosen at random too."""
    writer = _Writer(seed)
    steps = []
    for index in range(writer.dice.randint(2, 4)):
        statements = [line for _ in range(writer.dice.randint(1, 4)) for line in (writer.statement(), "PAUSE_HERE")]
        trigger = f"@listen(step_{index - 1})" if index else "@start()"
        steps.append(f"{trigger}\ndef step_{index}(self):\n" + textwrap.indent("\n".join(statements), "    "))
    steps.append(f"@listen(step_{len(steps) - 1})\ndef report(self):\n    return picture(self)")
    first, *rest = (HEAD + textwrap.indent("\n\n".join(["", *steps]), "    ") + COUNTING).split("PAUSE_")
    chosen = writer.dice.randrange(len(rest) // 3, len(rest))
    for index, text in enumerate(rest):
        here, turn = ("pause()", "paused") if index == chosen else ("pass", "")
        first += (here if text.startswith("HERE") else turn) + text[4:]
    return first
