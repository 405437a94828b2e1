"""The OpenAPI document, made from the declarations that check each request."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from crewledger.server.http.amp_errors import AmpError, is_amp
from crewledger.server.http.routing import Route

Json = dict[str, Any]


class Problem(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Refusal(BaseModel):
    """Why a request was not carried out."""

    detail: str | list[Problem]


def document(routes: Sequence[Route]) -> Json:
    routes = [route for route in routes if route.roles != "public"]
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(Refusal, "serialization"), (AmpError, "serialization")]
    for route in routes:
        models += [(route.body, "validation")] if route.body else []
        models += [(model, "serialization") for model in (route.response, *route.other_responses.values()) if model]
    references, schemas = models_json_schema(list(dict.fromkeys(models)), ref_template="#/components/schemas/{model}")
    paths: Json = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, references)
    return {
        "openapi": "3.1.0",
        "info": {"title": "crewledger", "summary": "Durable execution for CrewAI.", "version": version("crewledger")},
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, references: dict[Any, Json]) -> Json:
    def content(schema: Json) -> Json:
        return {"application/json": {"schema": schema}}

    refusal = references[AmpError if is_amp(route.path) else Refusal, "serialization"]
    answer: Json = {media_type: {} for media_type in route.media_types}
    if route.response:
        answer |= content(references[route.response, "serialization"])
    responses = {"200": {"description": "OK", "content": answer}}
    for status, model in route.other_responses.items():
        schema = references[model, "serialization"]
        responses[str(status)] = {
            "description": HTTPStatus(status).phrase,
            "content": content(schema if status < 400 else {"anyOf": [schema, refusal]}),
        }
    responses["4XX"] = {"description": "Refused; nothing has changed.", "content": content(refusal)}
    responses["5XX"] = {"description": "The server cannot do this now.", "content": content(refusal)}
    group = route.path.split("/")[1]
    operation: Json = {
        "operationId": route.handler.__name__ + ("_under_runs" if group == "runs" else ""),
        "tags": [group],
        "summary": (inspect.getdoc(route.handler) or "").partition("\n")[0],
        "description": f"Needs the {' or '.join(route.roles)} role.",
        "parameters": _parameters(route),
        "responses": responses,
    }
    if route.body:
        required = any(field.is_required() for field in route.body.model_fields.values())
        operation["requestBody"] = {"required": required, "content": content(references[route.body, "validation"])}
    return operation


def _parameters(route: Route) -> list[Json]:
    text = {"type": "string", "minLength": 1}
    query = route.query.model_json_schema() if route.query else {}
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": text}
            for name in re.findall(r"{(\w+)}", route.path)
        ),
        *(
            {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": _never_null(schema)}
            for name, schema in query.get("properties", {}).items()
        ),
        *(
            {"name": name, "in": "header", "required": use.startswith("Required"), "description": use, "schema": text}
            for name, use in route.headers.items()
        ),
    ]


def _never_null(schema: Json) -> Json:
    """A query can leave a value out, but has no way to say null."""
    return next((choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}), schema)
