"""The commands that make and choose heads."""

import tomllib
from typing import Annotated, Any

import typer

from decisiontool.cli.console import show
from decisiontool.cli.options import (
    Folder,
    Head,
    Json,
    Log,
    Name,
    Profile,
    open_workspace,
    pairs,
    refuse_with,
    suggest,
)

app = typer.Typer()


@app.command()
def train(
    ctx: typer.Context,
    learner: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="caps-brier, caps-log, positive-sft, full-sft, temperature, or a plugin's. "
            "Default: the profile's.",
        ),
    ] = None,
    n: Annotated[
        int | None, typer.Option("--n", help="Use at most this many interactions. Default: all.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The training seed. Default: 0.")] = None,
    profile: Profile = None,
    name: Name = None,
    from_head: Annotated[
        str | None, typer.Option("--from", metavar="HEAD", help="Go on from this head.")
    ] = None,
    epochs: Annotated[float | None, typer.Option(help="Passes over the rows.")] = None,
    steps: Annotated[int | None, typer.Option(help="An exact number of steps instead.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Records in a step.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any profile key, as in head.scale=25."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the newest interrupted training.")
    ] = False,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Learn a head from a log, and keep its best checkpoint.

    The newest tenth of the interactions is held out, and its outcomes choose the checkpoint.
    Flags beat the profile.
    """
    from decisiontool.report import runs as pages

    flags = {
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    changes = {key: _value(text) for key, text in pairs("--set", settings).items()}
    changes |= {f"train.{key}": value for key, value in flags.items() if value is not None}
    result = open_workspace(ctx, folder, log).train(
        learner=learner,
        n=n,
        seed=seed,
        profile=profile,
        name=name,
        from_head=from_head,
        settings=changes,
        resume=resume,
    )
    show(result, pages.trained(result), as_json)
    suggest(ctx, "eval" if result.labelled else "correct")


def _value(text: str) -> Any:
    """As TOML reads it, except that text needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


@app.command()
def select(
    ctx: typer.Context,
    runs: Annotated[
        list[str] | None, typer.Argument(help="Runs to choose among. Default: the newest.")
    ] = None,
    promote: Annotated[
        bool, typer.Option("--promote", help="Make it the live head, which `decide` uses.")
    ] = False,
    rollback: Annotated[bool, typer.Option("--rollback", help="Undo the last promotion.")] = False,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why, for the record.", show_default=False)
    ] = "",
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Show which checkpoint held-out outcomes favour, or promote it."""
    from decisiontool.report import runs as pages

    workspace = open_workspace(ctx, folder, log)
    if rollback:
        refuse_with("--rollback", {"--promote": promote, "a run": runs})
        undone = workspace.rollback(reason=reason)
        show(undone, [f"The live head is {undone.head} again, not {undone.previous}."], as_json)
        return
    result = workspace.select(runs or (), promote=promote, reason=reason)
    show(result, pages.selection(result, checkpoints=not promote), as_json)
    suggest(
        ctx, *(["decide", "some text"] if result.promoted else ["select", result.head, "--promote"])
    )


@app.command()
def correct(
    ctx: typer.Context,
    head: Head = None,
    method: Annotated[
        str, typer.Option(metavar="temperature|backward", help="How to correct.")
    ] = "temperature",
    flip_rate: Annotated[
        float | None,
        typer.Option(metavar="F", help="The known share of outcomes that are logged wrongly."),
    ] = None,
    name: Name = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Recalibrate a head's confidence, as a new head.

    A temperature is fitted on outcomes that the head wasn't trained on. Backward correction undoes
    a known flip rate. Neither changes any answer.
    """
    from decisiontool.report import runs as pages

    workspace = open_workspace(ctx, folder, log)
    result = workspace.correct(head, method=method, flip_rate=flip_rate, name=name)
    show(result, pages.corrected(result), as_json)
    suggest(ctx, *(["eval"] if result.labelled else ["select", "--promote"]))


@app.command()
def profiles(
    ctx: typer.Context,
    name: Annotated[
        str | None, typer.Argument(help="Check this profile or file, and show its settings.")
    ] = None,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """List the profiles, or check one."""
    from decisiontool.report import runs as pages

    workspace = open_workspace(ctx, folder)
    if name is None:
        summaries = workspace.list_profiles()
        show({"profiles": summaries}, pages.profiles(summaries), as_json)
    else:
        summary = workspace.check_profile(name)
        show(summary, pages.profile(summary), as_json)
