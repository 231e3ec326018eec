"""`decisiontool decide`"""

import sys
from io import BufferedIOBase
from typing import Annotated, Any, cast

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    JsonFlag,
    LogFlag,
    OptionsFlag,
    ProfileFlag,
    RuleFlag,
    WorkspaceFlag,
    open_workspace,
    suggest_next,
)
from decisiontool.errors import InputError

app = typer.Typer()

DecidingHeadFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="The head that decides. Default: live.")
]
PolicyFlag = Annotated[
    str | None, typer.Option(metavar="POLICY", help="The policy that routes. Default: live.")
]
ExploreFlag = Annotated[
    float,
    typer.Option(
        metavar="EPSILON",
        help="Draw actions, so that every option has a chance of at least EPSILON / K. "
        "Without this or --rule, take the top option.",
        show_default=False,
    ),
]
ExploreSeedFlag = Annotated[int | None, typer.Option(help="Seeds those draws. Default: random.")]
ShadowFlag = Annotated[
    bool, typer.Option("--shadow", help="Only recommend, while another system acts.")
]
NoLogFlag = Annotated[bool, typer.Option("--no-log", help="Log nothing.")]


@app.command()
def decide(
    ctx: typer.Context,
    text: Annotated[
        str | None, typer.Argument(help="One state to decide. Default: JSON Lines from stdin.")
    ] = None,
    options: OptionsFlag = None,
    suggestion: Annotated[
        str | None,
        typer.Option(
            metavar="OPTION", help="The option that a person or another system picked for TEXT."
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
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer requests with the live head and policy, and log each decision.

    A request is a line like {"state": "...", "options": ["a", "b"]}, or a System One request. Each
    gets one reply line, in order, once it is logged. A bad line gets an error line, the rest go on,
    and the exit code is then 2.
    """
    from decisiontool.data import json_values
    from decisiontool.report.pages import serving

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
        print_result(reply, serving.describe_reply(reply), as_json)
        if not no_log:
            (answer,) = reply["answers"].values()
            told = ["right"] if answer["route"] == "act" else ["--correction", answer["choice"]]
            told = ["right", "--action", "OPTION"] if shadow else told
            suggest_next(ctx, "log", "outcome", reply["id"], *told)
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
        print_message(
            f"{refused:,} of {answered:,} requests were refused; their replies say why.", "Error: "
        )
        raise typer.Exit(InputError.exit_code)
