"""`decisiontool serve`"""

from typing import TYPE_CHECKING, Annotated

import typer

from decisiontool import extras, limits
from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.decide import (
    DecidingHeadFlag,
    ExploreFlag,
    ExploreSeedFlag,
    NoLogFlag,
    PolicyFlag,
    ShadowFlag,
)
from decisiontool.cli.shared_flags import (
    JsonFlag,
    LogFlag,
    ProfileFlag,
    RuleFlag,
    WorkspaceFlag,
    open_workspace,
)

if TYPE_CHECKING:
    from decisiontool.server.runner import ServerInfo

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
    head: DecidingHeadFlag = None,
    policy: PolicyFlag = None,
    explore: ExploreFlag = 0.0,
    rule: RuleFlag = None,
    seed: ExploreSeedFlag = None,
    shadow: ShadowFlag = False,
    no_log: NoLogFlag = False,
    profile: ProfileFlag = None,
    max_options: Annotated[
        int,
        typer.Option(
            min=1, max=limits.SERVED_OPTIONS_PER_REQUEST, metavar="N", help="Of any one question."
        ),
    ] = limits.SERVED_OPTIONS,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="That the head may read for one request.")
    ] = limits.SERVED_TOKENS,
    max_waiting: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests in hand at once. More get 429.")
    ] = limits.SERVED_QUEUE_LENGTH,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer System One clients over HTTP, as decide would, and take their outcomes.

    Point a client's base URL at it, and send outcomes to /v1/outcomes. It follows every promotion
    and policy change while it runs. /docs describes the routes.
    """
    extras.require_extra("serve", "serve", "fastapi", "uvicorn", "python_multipart")

    from decisiontool.server import runner
    from decisiontool.serving.pipeline import DecideConfig

    def announce(now: "ServerInfo") -> None:
        print_result(now, [f"Serving on {now.url}"], as_json)
        print_message(
            f"set TYPESAFE_BASE_URL={now.url} for a client, or open {now.url}/docs", "Next: "
        )

    runner.serve(
        open_workspace(ctx, folder, log),
        DecideConfig(head, policy, profile, explore, rule, seed, not no_log, shadow, max_tokens),
        host=host,
        port=port,
        key=api_key or None,
        most_options=max_options,
        most_waiting=max_waiting,
        on_ready=announce,
    )
