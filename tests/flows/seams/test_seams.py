"""The patches to CrewAI: idle outside a job, and strict about which tools only read."""

from types import SimpleNamespace

from crewai.tools import BaseTool

from crewledger.flows.seams.required.read_only_tools import only_reads
from crewledger.flows.testing.processes import in_clean_process
from support.shapes.parts import bank, clerk, crew_of, pays


def test_outside_a_job_crewai_does_as_it_always_did():
    def entries_into_a_raising_tool():
        entries = []
        crew_of(clerk(pays("a"), bank(lambda name: entries.append(name) or 1 / 0), native=False)).kickoff()
        return len(entries)

    assert in_clean_process(entries_into_a_raising_tool) == 6


def test_a_shipped_reader_is_known_by_its_package_its_name_and_its_own_body():
    def tool_class(module, name, base=BaseTool, **members):
        return type(BaseTool)(name, (base,), {"__module__": module, **members})

    body = {"_run": lambda self: None}
    search = tool_class("crewai_tools.tools.serper", "SerperDevTool", **body)

    assert only_reads(search)
    assert only_reads(tool_class("mine", "Configured", search))
    assert not only_reads(tool_class("mine", "Rewritten", search, **body))
    assert not only_reads(tool_class("mine", "SerperDevTool", **body))
    assert not only_reads(tool_class("crewai_tools.tools.files", "FileWriterTool", **body))
    for name in ("ScrapflyScrapeWebsiteTool", "WeaviateVectorSearchTool", "FirecrawlCrawlWebsiteTool", "SpiderTool"):
        assert not only_reads(tool_class("crewai_tools.tools.web", name, **body))
    assert only_reads(search, SimpleNamespace(save_file=False))
    assert not only_reads(search, SimpleNamespace(save_file=True))
    assert not only_reads(search, SimpleNamespace(config={"actions": [{"type": "click"}]}))
