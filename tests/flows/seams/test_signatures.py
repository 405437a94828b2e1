"""A patched name looks as it did, since frameworks decide how to call a function by inspecting it."""

import json

from support.programs import python

COMPARE = """
import importlib, inspect, json, sys
from crewledger.flows import seams
from crewledger.flows.seams.catalog import SEAMS

seams.keep_crewai_offline()
present = [seam for seam in SEAMS if not seams.installer._is_absent(seam)]
for name in ("crewai.a2a.wrapper", "mcp", *(f"{seams.__name__}.{seam}" for seam in present)):
    importlib.import_module(name)

def functions():
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("crewai", "openai", "anthropic", "httpx", "mcp", "rich")):
            classes = [each for each in vars(module).values() if type in type(each).__mro__]
            for owner in (module, *(each for each in classes if each.__module__ == module_name)):
                for name, value in list(vars(owner).items()):
                    if issubclass(type(value), (type(functions), staticmethod, classmethod)):
                        yield owner, name, value

def look(value):
    function = getattr(value, "__func__", value)
    return {
        "binding": type(value),
        "async": inspect.iscoroutinefunction(function),
        "signature": inspect.signature(function),
        **{name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")},
    }

before = list(functions())
seams.install()
patched, changed = [], []
for owner, name, old in before:
    if (new := vars(owner)[name]) is not old:
        patched.append(label := f"{owner.__name__}.{name}")
        changed += [f"{label}: {aspect}" for aspect, value in look(old).items() if look(new)[aspect] != value]
        changed += [f"{label}: {attribute}" for attribute in vars(old).keys() - vars(new).keys()]
print(json.dumps([patched, changed]))
"""


def test_every_patched_function_keeps_its_kind_its_signature_and_its_attributes():
    with python(COMPARE) as program:
        patched, changed = json.loads(program.stdout.read().splitlines()[-1])

    assert {"Crew.akickoff", "Task.aexecute_sync", "AgentExecutor.invoke_async"} <= set(patched)
    assert not changed, ", ".join(changed)
