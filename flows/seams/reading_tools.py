"""The tool classes that are known to change nothing. SQL, browser and code tools can write, so they are not here."""

from __future__ import annotations

_READERS = {
    "crewai": """
        AddImageTool DeferredToolResultReader InspectSpreadsheetTool QuerySpreadsheetTool ReadFileTool RecallMemoryTool
        """,
    "crewai_tools": """
        ArxivPaperTool AzureDocumentDBVectorSearchTool BedrockKBRetrieverTool BraveSearchTool BraveSearchToolBase
        BrightDataSearchTool BrightDataWebUnlockerTool BrowserbaseLoadTool CSVSearchTool CodeDocsSearchTool
        ContextualAIQueryTool ContextualAIRerankTool CouchbaseFTSVectorSearchTool DB2VectorSearchTool DOCXSearchTool
        DirectoryReadTool DirectorySearchTool EXASearchTool ExaSearchTool FileReadTool FirecrawlCrawlWebsiteTool
        FirecrawlScrapeWebsiteTool FirecrawlSearchTool GithubSearchTool HyperbrowserLoadTool JSONSearchTool
        JinaScrapeWebsiteTool LinkupSearchTool MDXSearchTool MongoDBVectorSearchTool MySQLSearchTool OCRTool
        OracleVectorSearchTool OxylabsAmazonProductScraperTool OxylabsAmazonSearchScraperTool
        OxylabsGoogleSearchScraperTool OxylabsUniversalScraperTool PDFSearchTool ParallelSearchTool
        QdrantVectorSearchTool RagTool S3ReaderTool ScrapeElementFromWebsiteTool ScrapeWebsiteTool
        ScrapegraphScrapeTool ScrapflyScrapeWebsiteTool SeleniumScrapingTool SerpApiGoogleSearchTool
        SerpApiGoogleShoppingTool SerperDevTool SerperScrapeWebsiteTool SerplyJobSearchTool SerplyNewsSearchTool
        SerplyScholarSearchTool SerplyWebSearchTool SerplyWebpageToMarkdownTool SpiderTool TXTSearchTool
        TavilyExtractorTool TavilyGetResearchTool TavilySearchTool URLReadTool VisionTool WaitTool
        WeaviateVectorSearchTool WebsiteSearchTool XMLSearchTool YoutubeChannelSearchTool YoutubeVideoSearchTool
        """,
}
_NAMES = {(package, name) for package, names in _READERS.items() for name in names.split()}


def only_reads(tool_class: type) -> bool:
    """Judged by the class that supplies `_run`, since a subclass with its own may do anything."""
    author = next((kind for kind in tool_class.__mro__ if "_run" in vars(kind)), tool_class)
    return (author.__module__.partition(".")[0], author.__name__) in _NAMES
