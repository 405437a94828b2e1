"""The tool classes that are known to change nothing, each by a reading of its source (crewai-tools 1.15.30).

Left out: SQL, browser and code tools; Scrapfly, where the model chooses the request's method and body; Weaviate, which
creates collections; and Firecrawl's crawl, Hyperbrowser and Spider, which start a crawl that is paid by the page.
"""

from __future__ import annotations

from typing import Any

_READERS = {
    "crewai": """
        AddImageTool DeferredToolResultReader InspectSpreadsheetTool QuerySpreadsheetTool ReadFileTool RecallMemoryTool
        """,
    "crewai_tools": """
        ArxivPaperTool AzureDocumentDBVectorSearchTool BedrockKBRetrieverTool BraveSearchTool BraveSearchToolBase
        BrightDataSearchTool BrightDataWebUnlockerTool BrowserbaseLoadTool CSVSearchTool CodeDocsSearchTool
        ContextualAIQueryTool ContextualAIRerankTool CouchbaseFTSVectorSearchTool DB2VectorSearchTool DOCXSearchTool
        DirectoryReadTool DirectorySearchTool EXASearchTool ExaSearchTool FileReadTool FirecrawlScrapeWebsiteTool
        FirecrawlSearchTool GithubSearchTool JSONSearchTool JinaScrapeWebsiteTool LinkupSearchTool MDXSearchTool
        MongoDBVectorSearchTool MySQLSearchTool OCRTool OracleVectorSearchTool OxylabsAmazonProductScraperTool
        OxylabsAmazonSearchScraperTool OxylabsGoogleSearchScraperTool OxylabsUniversalScraperTool PDFSearchTool
        ParallelSearchTool QdrantVectorSearchTool RagTool S3ReaderTool ScrapeElementFromWebsiteTool ScrapeWebsiteTool
        ScrapegraphScrapeTool SeleniumScrapingTool SerpApiGoogleSearchTool SerpApiGoogleShoppingTool SerperDevTool
        SerperScrapeWebsiteTool SerplyJobSearchTool SerplyNewsSearchTool SerplyScholarSearchTool SerplyWebSearchTool
        SerplyWebpageToMarkdownTool TXTSearchTool TavilyExtractorTool TavilyGetResearchTool TavilySearchTool
        URLReadTool VisionTool WaitTool WebsiteSearchTool XMLSearchTool YoutubeChannelSearchTool
        YoutubeVideoSearchTool
        """,
}
_NAMES = {(package, name) for package, names in _READERS.items() for name in names.split()}
#: With one of these set, a search tool also writes files.
_WRITING_OPTIONS = ("download_pdfs", "save_file")


def only_reads(tool_class: type, tool: Any = None) -> bool:
    """Judged by the class that supplies `_run`, since a subclass with its own may do anything."""
    author = next((kind for kind in tool_class.__mro__ if "_run" in vars(kind)), tool_class)
    return (author.__module__.partition(".")[0], author.__name__) in _NAMES and not _is_set_to_write(tool)


def _is_set_to_write(tool: Any) -> bool:
    config = getattr(tool, "config", None)
    # Firecrawl's `actions` click and type in the page before it is read.
    acts = isinstance(config, dict) and config.get("actions")
    return bool(acts) or any(getattr(tool, option, False) for option in _WRITING_OPTIONS)
