"""Every Python block of the docs runs: those of one page in order, as one script, in an empty folder."""

import ast
import asyncio
import dataclasses
import inspect
import linecache
import os
import re
import subprocess
import sys
import textwrap
import types
from functools import partial
from pathlib import Path
from typing import get_args

import pytest

from crewledger import flows, receipts
from crewledger.flows.model.job_filter import JobFilter, ReceiptFilter
from crewledger.flows.model.phases import Phase
from crewledger.flows.model.start_options import StartOptions
from crewledger.flows.testing.processes import ProcessFailed, in_clean_process
from crewledger.server.cli import COMMANDS
from support.release import COMMIT

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\b.*?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```", re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if BLOCK.search(page.read_text())]


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def run_page(page, folder, model_url):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    os.environ.update(OPENAI_BASE_URL=model_url, OPENAI_API_KEY="none", CREWAI_STORAGE_DIR=str(folder / ".crewai"))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    text = page.read_text()
    linecache.updatecache(str(page))
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, optimize=0)
        if inspect.iscoroutine(pending := eval(code, vars(script))):
            asyncio.run(pending)
    for name, test in list(vars(script).items()):
        if name.startswith("test_") and not inspect.signature(test).parameters:
            test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_run(page, tmp_path, world):
    in_clean_process(partial(run_page, page, tmp_path, f"{world.url}/v1"))


@pytest.mark.slow
def test_the_python_blocks_of_the_released_docs_still_run(tmp_path, world):
    pages = git("grep", "-l", "```python", COMMIT, "--", "README.md", "docs").split()
    assert len(pages) > 5
    for number, name in enumerate(pages):
        (folder := tmp_path / str(number)).mkdir()
        (page := tmp_path / Path(name.partition(":")[2]).name).write_text(git("show", name))
        in_clean_process(partial(run_page, page, folder, f"{world.url}/v1"))


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", CODE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/cli.md", COMMANDS),
        ("reference/jobs.md", [*flows.Job.model_fields, *StartOptions.model_fields, *get_args(Phase)]),
        ("reference/ledger.md", receipts.__all__),
        ("reference/python.md", flows.__all__),
        ("reference/python.md", [name for name in dir(flows.Runtime) if not re.search("^_|_async$", name)]),
        ("reference/python.md", [field.name for field in dataclasses.fields(flows.Entry)][1:]),
        ("guides/limits.md", flows.Policy.model_fields),
        ("guides/finding.md", [*JobFilter.model_fields, *ReceiptFilter.model_fields]),
    ],
)
def test_a_page_names_all_that_it_is_the_reference_for(page, names):
    named = re.findall(r"`(\w+)", CODE.sub("", (ROOT / "docs" / page).read_text()))
    assert set(names) - set(named) == set()


def test_a_broken_block_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\nText\n```python\nassert x == 2\n```\n")
    with pytest.raises(ProcessFailed, match=r'page\.md", line 6'):
        in_clean_process(partial(run_page, page, tmp_path, ""))
