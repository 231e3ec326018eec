"""`decisiontool decide`"""

import sys
from io import BufferedIOBase
from typing import Annotated, Any, cast

import typer

from decisiontool.cli.console import say, show
from decisiontool.cli.options import (
    Folder,
    Json,
    Log,
    Options,
    Profile,
    Rule,
    open_workspace,
    suggest,
)
from decisiontool.errors import InputError

app = typer.Typer()

DecidingHead = Annotated[
    str | None, typer.Option(metavar="NAME", help="The head that decides. Default: live.")
]
Policy = Annotated[
    str | None, typer.Option(metavar="POLICY", help="The policy that routes. Default: live.")
]
Explore = Annotated[
    float,
    typer.Option(
        metavar="EPSILON",
        help="Draw actions, so that every option has a chance of at least EPSILON / K. "
        "Without this or --rule, take the top option.",
        show_default=False,
    ),
]
Seed = Annotated[int | None, typer.Option(help="Seeds those draws. Default: random.")]
Shadow = Annotated[
    bool, typer.Option("--shadow", help="Only recommend, while another system acts.")
]
NoLog = Annotated[bool, typer.Option("--no-log", help="Log nothing.")]


@app.command()
def decide(
    ctx: typer.Context,
    text: Annotated[
        str | None, typer.Argument(help="One state to decide. Default: JSON Lines from stdin.")
    ] = None,
    options: Options = None,
    suggestion: Annotated[
        str | None,
        typer.Option(
            metavar="OPTION", help="The option that a person or another system picked for TEXT."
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
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Answer requests with the live head and policy, and log each decision.

    A request is a line like {"state": "...", "options": ["a", "b"]}, or a System One request. Each
    gets one reply line, in order, once it is logged. A bad line gets an error line, the rest go on,
    and the exit code is then 2.
    """
    from decisiontool.data import json_values
    from decisiontool.report import decisions as pages

    workspace = open_workspace(ctx, folder, log)
    given: dict[str, Any] = {
        "options": options,
        "explore": explore,
        "rule": rule,
        "seed": seed,
        "profile": profile,
        "policy": policy,
        "shadow": shadow,
    }
    if text not in (None, "-"):
        reply = workspace.decide(text, head=head, suggestion=suggestion, logged=not no_log, **given)
        show(reply, pages.decision(reply), as_json)
        if not no_log:
            (answer,) = reply["answers"].values()
            told = ["right"] if answer["route"] == "act" else ["--correction", answer["choice"]]
            told = ["right", "--action", "OPTION"] if shadow else told
            suggest(ctx, "log", "outcome", reply["id"], *told)
        return
    if suggestion is not None:
        raise InputError(
            '--suggestion goes with one text. In JSON Lines, use the key "suggestion".'
        )
    if text is None and sys.stdin.isatty():
        raise InputError('Give a text, as in decide "my card is lost", or pipe in JSON Lines.')
    decider = workspace.decider(head, logged=not no_log, **given)
    answered = refused = 0
    for replies in decider.stream(cast(BufferedIOBase, sys.stdin.buffer)):
        sys.stdout.buffer.write(json_values.dump_lines(replies))
        sys.stdout.buffer.flush()
        answered, refused = answered + len(replies), refused + sum("error" in r for r in replies)
    if refused:
        say(f"{refused:,} of {answered:,} requests were refused; their replies say why.", "Error: ")
        raise typer.Exit(InputError.exit_code)
