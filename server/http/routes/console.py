"""The console's files. They hold no data, so they are the one thing that is served without a token."""

from __future__ import annotations

from pathlib import Path

from aiohttp import web

from crewledger.server.http.routing import PUBLIC, Routes

routes = Routes()

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FOLDER = Path(__file__).parents[2] / "console"
_FILES = {file.relative_to(_FOLDER).as_posix(): file for file in _FOLDER.rglob("*") if file.suffix in _TYPES}
_HEADERS = {
    # Trusted types make the browser refuse any string that a script hands to its HTML parser.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@routes.get("/", roles=PUBLIC, response=None)
async def lead_to_console(request: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": "/console"})


@routes.get("/console", "/console/", "/console/{file}", "/console/{folder}/{file}", roles=PUBLIC, response=None)
async def get_console(request: web.Request) -> web.FileResponse:
    if not (file := _FILES.get("/".join(request.match_info.values()) or "index.html")):
        raise web.HTTPNotFound
    return web.FileResponse(file, headers=_HEADERS | {"Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8"})
