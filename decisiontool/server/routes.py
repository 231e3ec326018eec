"""Defines the HTTP routes, which pass requests and outcomes to a `DecisionService`."""

from asyncio import FIRST_COMPLETED, ensure_future, wait, wrap_future
from concurrent.futures import Future
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from decisiontool.server import assets, bodies, openapi, parsing, schemas
from decisiontool.server.http_errors import ApiError, InvalidBodyError
from decisiontool.server.middleware import REQUEST_ID_HEADER, make_json_response
from decisiontool.server.openapi import describe_route
from decisiontool.serving.outcome_intake import OutcomeMismatchError
from decisiontool.serving.service import MODEL_ALIASES, DecisionService
from decisiontool_runtime import limits
from decisiontool_store.sql import utc_now

T = TypeVar("T")

_LONG_CONTEXT_HEADER = "typesafe-danger-zone-long-context"
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


async def _await_unless_disconnected(work: "Future[T]", request: Request) -> T:
    """Await the work, or cancel it if its client disconnects while it is still queued.

    A client that times out tries again, so its first request would only add load.
    """
    done, disconnect = wrap_future(work), ensure_future(request.receive())
    futures: list[Any] = [done, disconnect]
    await wait(futures, return_when=FIRST_COMPLETED)
    disconnect.cancel()
    if work.cancel():
        raise ClientDisconnect
    return await done


def create_app(service: DecisionService, max_options: int) -> FastAPI:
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

    @app.post("/v1/systemone", **describe_route(schemas.SystemOneResponse, openapi.SYSTEM_ONE_BODY))
    async def system_one(request: Request) -> Response:
        """Answer named questions about one state. The reply comes once the decision is on disk."""
        long = request.headers.get(_LONG_CONTEXT_HEADER, "").lower() == "true"
        max_characters = limits.STATE_CHARACTERS if long else limits.SERVED_CHARACTERS
        value, parts = await bodies.read_body(request, max_characters)
        body = parsing.validate_request(value, max_options, max_characters)
        with assets.attach_images(body, parts) as body:
            try:
                future = service.decide(parsing.convert_request(body), body.model)
                reply = await _await_unless_disconnected(future, request)
            except ValueError as error:
                raise ApiError(str(error)) from None
        assert reply is not None
        return make_json_response(reply, headers={REQUEST_ID_HEADER: reply["id"]})

    @app.post("/v1/outcomes", **describe_route(schemas.OutcomesResponse, openapi.OUTCOMES_BODY))
    async def outcomes(request: Request) -> Response:
        """Report the outcome of one decision, or a list of outcomes. All are recorded, or none."""
        value, _ = await bodies.read_body(request, limits.SERVED_CHARACTERS)
        try:
            result = await wrap_future(service.record_outcomes(parsing.parse_outcomes(value)))
        except OutcomeMismatchError as error:
            raise InvalidBodyError(
                (parsing.locate_error(value, index, key), message, "value_error")
                for index, key, message in error.problems
            ) from None
        return make_json_response(asdict(result))

    @app.get("/v1/models", **describe_route(schemas.Models))
    async def models() -> Response:
        """List the names that `model` accepts: the head that answers now, then its aliases."""
        await wrap_future(service.request_refresh())
        live = service.deployment
        head, policy = live.head_name, live.policy.version
        date = ((live.run and live.run.created_at) or utc_now()).date().isoformat()
        texts = {head: f"Answers for the log {service.log_name}, under policy {policy}."}
        texts |= dict.fromkeys(MODEL_ALIASES, f"Whichever head answers. Now that is {head}.")
        listed = [schemas.Model(name=k, description=v, release_date=date) for k, v in texts.items()]
        return make_json_response(schemas.Models(models=listed))

    @app.get("/health", **describe_route(schemas.Health, guarded=False))
    async def health() -> Response:
        """Return 200, or 503 for ten seconds after the head or the store fails. It needs no key."""
        if service.recent_failure is not None:
            return make_json_response({"status": "failing"}, 503)
        return make_json_response({"status": "ok"})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. /docs lists the routes, and a client's base URL has no /v1"
        return make_json_response({"detail": message}, error.status_code, error.headers)

    openapi.publish_docs(app)
    return app
