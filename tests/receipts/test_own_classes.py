"""crewledger's own classes are found again by name, wherever their modules are."""

import json
import sys
from dataclasses import make_dataclass
from types import ModuleType

import pytest

from crewledger import flows, receipts
from crewledger.receipts import UnstorableValue, codec
from crewledger.receipts.codec.own_classes import is_own
from support.programs import python

READER = """
import json, sys
from crewledger.receipts import codec
print(codec.decode(json.loads(sys.argv[1])).total_tokens)
"""


def define_in(path, monkeypatch):
    module = ModuleType(path)
    module.Crate = make_dataclass("Crate", ["weight"])
    module.Crate.__module__ = path
    monkeypatch.setitem(sys.modules, path, module)
    return module.Crate


def test_a_value_is_decoded_after_its_class_has_moved(monkeypatch):
    with monkeypatch.context() as before:
        tree = codec.encode(define_in("crewledger.flows.here", before)(3))
    assert define_in("crewledger.server.there", monkeypatch)(3) == codec.decode(tree)


def test_a_name_that_two_classes_share_is_refused(monkeypatch):
    tree = codec.encode(define_in("crewledger.flows.here", monkeypatch)(3))
    define_in("crewledger.flows.there", monkeypatch)
    with pytest.raises(UnstorableValue, match="crewledger:Crate"):
        codec.decode(tree)


@pytest.mark.parametrize("name", ["Usage", pytest.param("StateWithId of crewledger:Usage", marks=pytest.mark.slow)])
def test_a_process_that_has_loaded_only_the_ledger_finds_the_class(name):
    tree = {"$": "model", "class": f"crewledger:{name}", "v": {"total_tokens": 7}}
    with python(READER, json.dumps(tree)) as reader:
        assert reader.stdout.read() == "7\n"


def test_each_public_class_and_each_error_has_a_name_of_its_own():
    exported = [getattr(package, name) for package in (flows, receipts) for name in package.__all__]
    errors = [kind for kind in codec.subclasses(BaseException) if is_own(kind.__module__)]
    for kind in (*exported, *errors):
        if isinstance(kind, type) and not kind.__name__.startswith("_"):
            assert codec.find_class(codec.class_name(kind), BaseException if kind in errors else object) is kind
