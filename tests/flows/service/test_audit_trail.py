from contextlib import closing

import pytest

from crewledger.flows.service.access.audit_trail import trail
from crewledger.flows.service.jobs import Jobs
from crewledger.receipts import StoreError, audit


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)])
def test_the_databases_refuse_to_change_or_delete_an_entry(kind, request, tmp_path):
    statements = ["UPDATE audit SET actor = 'another'", "DELETE FROM audit"]
    if kind == "postgres":
        statements.append("TRUNCATE audit")
        jobs = Jobs.connect(request.getfixturevalue("postgres").new_database())
    else:
        jobs = Jobs.open(tmp_path)
    with closing(jobs):
        for database in (jobs.database, jobs.ledger.database):
            database.write(lambda transaction: audit.record(transaction, "operator", "paused"))
            for sql in statements:
                with pytest.raises(StoreError, match="append-only"):
                    database.write(lambda transaction, sql=sql: transaction.execute(sql).rowcount)
        assert [entry.actor for entry in trail(jobs).entries] == ["operator"] * 2
