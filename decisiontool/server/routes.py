"""The routes."""

from asyncio import FIRST_COMPLETED, ensure_future, wait, wrap_future
from concurrent.futures import Future
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decisiontool import limits
from decisiontool.server import assets, bodies, http_errors, openapi, parsing, schemas
from decisiontool.server.middleware import (
    REQUEST_ID_HEADER,
    make_error_response,
    make_json_response,
)
from decisiontool.serving.outcome_intake import OutcomeMismatchError
from decisiontool.serving.service import MODEL_ALIASES, DecisionService

T = TypeVar("T")

_LONG_CONTEXT = "typesafe-danger-zone-long-context"
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


async def _unless_abandoned(work: "Future[T]", request: Request) -> T:
    """A client that times out tries again, so what it left in the queue would only add load."""
    done, gone = wrap_future(work), ensure_future(request.receive())
    either: list[Any] = [done, gone]
    await wait(either, return_when=FIRST_COMPLETED)
    gone.cancel()
    if work.cancel():
        raise ClientDisconnect
    return await done


def create_app(service: DecisionService, most_options: int) -> FastAPI:
    app = FastAPI(
        title="decisiontool",
        version=version("decisiontool"),
        summary="The System One API, with a route for outcomes.",
        # FastAPI's own pages fetch their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
    )

    @app.post(
        "/v1/systemone",
        **openapi.describe_route(schemas.SystemOneResponse, openapi.SYSTEM_ONE_BODY),
    )
    async def system_one(request: Request) -> Response:
        """Answer named questions about one state. The reply comes once the decision is on disk."""
        long = request.headers.get(_LONG_CONTEXT, "").lower() == "true"
        most = limits.STATE_CHARACTERS if long else limits.SERVED_CHARACTERS
        value, parts = await bodies.read_body(request, most)
        with assets.attach_images(
            parsing.validate_request(value, most_options, most), parts
        ) as sent:
            try:
                asked = service.decide(parsing.convert_request(sent), sent.model)
                reply = await _unless_abandoned(asked, request)
            except ValueError as error:
                raise http_errors.make_error(str(error)) from None
        assert reply is not None
        return make_json_response(reply, headers={REQUEST_ID_HEADER: reply["id"]})

    @app.post(
        "/v1/outcomes", **openapi.describe_route(schemas.OutcomesResponse, openapi.OUTCOMES_BODY)
    )
    async def outcomes(request: Request) -> Response:
        """Say what became of one decision, or of a list of them. All are recorded, or none."""
        value, _ = await bodies.read_body(request, limits.SERVED_CHARACTERS)
        try:
            return make_json_response(
                asdict(await wrap_future(service.record_outcomes(parsing.parse_outcomes(value))))
            )
        except OutcomeMismatchError as error:
            raise http_errors.make_validation_error(
                (parsing.locate_error(value, number, key), why, "value_error")
                for number, key, why in error.problems
            ) from None

    @app.get("/v1/models", **openapi.describe_route(schemas.Models))
    async def models() -> Response:
        """The names that `model` accepts: the head that answers now, and then its aliases."""
        await wrap_future(service.request_refresh())
        now = service.status
        about = {now.model: f"Answers for the log {now.log}, under policy {now.policy}."}
        about |= dict.fromkeys(MODEL_ALIASES, f"Whichever head answers. Now that is {now.model}.")
        listed = [
            schemas.Model(name=name, description=text, release_date=now.created_on.isoformat())
            for name, text in about.items()
        ]
        return make_json_response(schemas.Models(models=listed))

    @app.get("/health", **openapi.describe_route(schemas.Health, guarded=False))
    async def health() -> Response:
        """200, or 503 for ten seconds after the head or the store has failed. It needs no key."""
        failing = service.recent_failure is not None
        return make_json_response(
            {"status": "failing" if failing else "ok"}, 503 if failing else 200
        )

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        why = f"{error.detail}. /docs lists the routes, and a client's base URL has no /v1"
        return make_error_response(http_errors.ApiError(error.status_code, why, error.headers))

    openapi.publish_docs(app)
    return app
