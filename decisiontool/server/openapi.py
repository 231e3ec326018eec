"""Builds the OpenAPI document, and a page that shows it without loading anything external."""

from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from decisiontool.server.schemas import Error, Outcome, SystemOneRequest

_SCHEMAS = "#/components/schemas/"
_REQUEST, _OUTCOME = ({"$ref": _SCHEMAS + name} for name in ("SystemOneRequest", "Outcome"))

SYSTEM_ONE_BODY = {
    "application/json": {"schema": _REQUEST},
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "required": ["request"],
            "properties": {"request": _REQUEST},
            "additionalProperties": {"type": "string", "format": "binary"},
        }
    },
}
OUTCOMES_BODY = {
    "application/json": {"schema": {"anyOf": [_OUTCOME, {"type": "array", "items": _OUTCOME}]}}
}

_COMMON_ERRORS = {
    401: "The API key is wrong",
    403: "The request has no API key",
    429: "Too many requests are waiting. See retry-after",
    503: "The head or the store is failing",
}
_BODY_ERRORS = {
    400: "The request is well formed, but exceeds a limit or can't be answered",
    413: "The body is too large",
    415: "The content type or encoding isn't supported",
    422: "The body doesn't fit the schema",
}


def describe_route(
    reply: type[BaseModel], body: dict[str, Any] | None = None, *, guarded: bool = True
) -> dict[str, Any]:
    """Return the FastAPI arguments that document a route. A `guarded` route needs the API key.

    Bodies are described by hand, because the routes read them themselves to enforce the limits.
    """
    errors = (_COMMON_ERRORS if guarded else {}) | (_BODY_ERRORS if body else {})
    return {
        "response_model": reply,
        "responses": {
            status: {"model": Error, "description": errors[status]} for status in sorted(errors)
        },
        "openapi_extra": ({"security": [{"key": []}]} if guarded else {})
        | ({"requestBody": {"required": True, "content": body}} if body else {}),
    }


def describe_metrics_route() -> dict[str, Any]:
    errors = {
        status: {
            "description": _COMMON_ERRORS[status],
            "content": {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}},
        }
        for status in (401, 403)
    }
    return {
        "response_class": PlainTextResponse,
        "responses": errors,
        "openapi_extra": {"security": [{"key": []}]},
    }


def publish_docs(app: FastAPI) -> None:
    """Serve /openapi.json and /docs. Both are built on first use, to keep the start short."""
    describe_routes = app.openapi

    @cache
    def build_document() -> dict[str, Any]:
        document = describe_routes()
        _, bodies = models_json_schema(
            [(SystemOneRequest, "validation"), (Outcome, "validation")],
            ref_template=_SCHEMAS + "{model}",
        )
        document["components"]["schemas"] |= bodies["$defs"]
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document

    @cache
    def render_page() -> str:
        from jinja2 import Environment

        source = (files(__package__) / "docs.html").read_text(encoding="utf-8")
        template = Environment(autoescape=True).from_string(source)
        return template.render(build_document(), schemas=_SCHEMAS)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return HTMLResponse(render_page())

    app.openapi = build_document  # type: ignore[method-assign]
