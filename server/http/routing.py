"""The one way to declare a route: who may call it, what it reads, and what it answers.

    routes = Routes()

    @routes.post("/jobs/{action_id}/fork", roles=CALLERS_AND_OPERATORS, body=ForkBody, response=Job)
    async def fork_job(request: web.Request, body: ForkBody) -> Job: ...

Before the handler runs, the token and its role are checked, whatever the path names is checked against the
token's crews, and `body` and `query` are validated. The handler returns its response model, or an aiohttp response.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel
from typing_extensions import NotRequired, Required, TypedDict, Unpack

from crewledger.flows.model.principal import Role
from crewledger.server.http.access import authorize
from crewledger.server.http.messages import read_body, read_query, reply

Handler = Callable[..., Awaitable[BaseModel | web.StreamResponse]]
Declared = TypeVar("Declared", bound=Handler)
#: Any one of these roles is enough. A "public" route needs no token.
Access = tuple[Role, ...] | Literal["public"]

PUBLIC: Access = "public"


class Declaration(TypedDict):
    roles: Required[Access]
    response: Required[type[BaseModel] | None]
    body: NotRequired[type[BaseModel]]
    query: NotRequired[type[BaseModel]]
    media_types: NotRequired[tuple[str, ...]]
    other_responses: NotRequired[Mapping[int, type[BaseModel]]]
    headers: NotRequired[Mapping[str, str]]
    all_crews: NotRequired[bool]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    roles: Access
    #: The JSON of a 200. None when the route answers only in another media type.
    response: type[BaseModel] | None
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    media_types: tuple[str, ...] = ("application/json",)
    #: Statuses other than 200 whose body is more than a `detail`.
    other_responses: Mapping[int, type[BaseModel]] = field(default_factory=dict)
    #: The request headers that the handler reads, each with what it is for.
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Whether the route speaks of every crew at once, so that a token limited to some is refused.
    all_crews: bool = False

    async def serve(self, request: web.Request) -> web.StreamResponse:
        if self.roles != "public":
            await authorize(request, self.roles, all_crews=self.all_crews)
        given: dict[str, Any] = {}
        if self.query:
            given["query"] = read_query(request, self.query)
        if self.body:
            given["body"] = await read_body(request, self.body)
        answer = await self.handler(request, **given)
        return answer if isinstance(answer, web.StreamResponse) else reply(answer)


class Routes:
    """A group of routes. Paths after the first are aliases."""

    def __init__(self) -> None:
        self._routes: list[Route] = []

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes)

    def get(self, *paths: str, **declaration: Unpack[Declaration]) -> Callable[[Declared], Declared]:
        return self._declare("GET", paths, declaration)

    def post(self, *paths: str, **declaration: Unpack[Declaration]) -> Callable[[Declared], Declared]:
        return self._declare("POST", paths, declaration)

    def delete(self, *paths: str, **declaration: Unpack[Declaration]) -> Callable[[Declared], Declared]:
        return self._declare("DELETE", paths, declaration)

    def _declare(self, method: str, paths: tuple[str, ...], declaration: Declaration) -> Callable[[Declared], Declared]:
        def add(handler: Declared) -> Declared:
            self._routes += [Route(method, path, handler, **declaration) for path in paths]
            return handler

        return add


#: Every route that the application serves.
ROUTES = web.AppKey("routes", list[Route])
