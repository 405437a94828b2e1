"""Rules of the source tree that import-linter cannot state."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SQL = re.compile(r"\b(SELECT\b.*\bFROM|INSERT INTO|UPDATE \w+ SET|DELETE FROM)\b")
#: The last two have databases of their own, which hold no jobs.
MAY_HOLD_SQL = ("flows/store/", "flows/postgres_persistence.py", "flows/crew_files/knowledge_store.py")


def test_the_sql_of_jobs_is_in_the_store():
    sources = [path for folder in ("flows", "server") for path in (ROOT / folder).rglob("*.py")]
    with_sql = [path.relative_to(ROOT).as_posix() for path in sources if SQL.search(path.read_text())]
    assert "flows/store/states.py" in with_sql
    assert [name for name in with_sql if not name.startswith(MAY_HOLD_SQL)] == []
