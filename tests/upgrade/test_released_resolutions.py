"""A resolution that the first release stored can be corrected, unless the effect was performed after it."""

import pytest

from crewledger.receipts import AlreadySettled, Ledger

RESOLVE = """
import contextlib, sys
from crewledger.receipts import Ledger
ledger = Ledger(sys.argv[1])
for key, outcome in (("found", "applied"), ("redone", "not_applied")):
    with contextlib.suppress(ZeroDivisionError):
        ledger.apply_once(key, {}, lambda _: 1 / 0)
    ledger.resolve(key, outcome, 448812, actor="ann")
    ledger.apply_once(key, {}, str)
"""


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def test_only_what_is_still_a_persons_word_can_be_corrected(release, request, tmp_path, database):
    on_files = database == "sqlite"
    place = tmp_path / "ledger.sqlite3" if on_files else request.getfixturevalue("postgres").new_database()
    release.run(RESOLVE, place)
    with Ledger(place) as ledger:
        assert [ledger.get(key).resolved_by for key in ("found", "redone")] == ["ann", None]
        assert ledger.resolve("found", "applied", "448812", correct=True).result == "448812"
        with pytest.raises(AlreadySettled):
            ledger.resolve("redone", "not_applied", correct=True)
