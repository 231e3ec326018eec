"""`decisiontool serve`"""

from typing import TYPE_CHECKING, Annotated

import typer

from decisiontool import extras, limits
from decisiontool.cli.console import say, show
from decisiontool.cli.decide import DecidingHead, Explore, NoLog, Policy, Seed, Shadow
from decisiontool.cli.options import Folder, Json, Log, Profile, Rule, open_workspace

if TYPE_CHECKING:
    from decisiontool.server.running import Listening

app = typer.Typer()


@app.command()
def serve(
    ctx: typer.Context,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="NUMBER", help="0 takes any free one.")
    ] = 8765,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="DECISIONTOOL_API_KEY",
            help="What clients must send. Prefer the variable: other users can see a flag.",
        ),
    ] = None,
    head: DecidingHead = None,
    policy: Policy = None,
    explore: Explore = 0.0,
    rule: Rule = None,
    seed: Seed = None,
    shadow: Shadow = False,
    no_log: NoLog = False,
    profile: Profile = None,
    max_options: Annotated[
        int,
        typer.Option(
            min=1, max=limits.SERVED_OPTIONS_IN_ALL, metavar="N", help="Of any one question."
        ),
    ] = limits.SERVED_OPTIONS,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="That the head may read for one request.")
    ] = limits.SERVED_TOKENS,
    max_waiting: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests in hand at once. More get 429.")
    ] = limits.SERVED_WAITING,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Answer System One clients over HTTP, as decide would, and take their outcomes.

    Point a client's base URL at it, and send outcomes to /v1/outcomes. It follows every promotion
    and policy change while it runs. /docs describes the routes.
    """
    extras.require("serve", "serve", "fastapi", "uvicorn", "python_multipart")

    from decisiontool.server import running
    from decisiontool.workflows.answering import DecideConfig

    def announce(now: "Listening") -> None:
        show(now, [f"Serving on {now.url}"], as_json)
        say(f"set TYPESAFE_BASE_URL={now.url} for a client, or open {now.url}/docs", "Next: ")

    running.serve(
        open_workspace(ctx, folder, log),
        DecideConfig(head, policy, profile, explore, rule, seed, not no_log, shadow, max_tokens),
        host=host,
        port=port,
        key=api_key or None,
        most_options=max_options,
        most_waiting=max_waiting,
        on_ready=announce,
    )
