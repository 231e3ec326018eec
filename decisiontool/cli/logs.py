"""`decisiontool log ...`"""

from typing import Annotated

import typer

from decisiontool.cli import feedback, upkeep
from decisiontool.cli.console import say, show
from decisiontool.cli.options import (
    Encoding,
    FlipRate,
    Folder,
    Head,
    Json,
    Log,
    Map,
    Profile,
    Rule,
    Sample,
    Set,
    Since,
    Until,
    Where,
    Yes,
    column_map,
    confirm,
    open_workspace,
    profile_changes,
    scope,
    suggest,
)
from decisiontool.errors import InputError

app = typer.Typer(no_args_is_help=True, help="Import, simulate, inspect, export and erase logs.")
app.add_typer(feedback.app)
app.add_typer(upkeep.app)


@app.command()
def simulate(
    ctx: typer.Context,
    dataset: Annotated[
        str,
        typer.Argument(help="A known name such as banking77, a file, a folder, or a Hub id."),
    ],
    n: Annotated[int | None, typer.Option("--n", help="Interactions to log. Default: all.")] = None,
    options: Annotated[
        str | None,
        typer.Option(metavar="K|all", help="Options per question. Default: all; banking77 has 10."),
    ] = None,
    epsilon: Annotated[float, typer.Option(help="The share of actions drawn uniformly.")] = 0.1,
    rule: Rule = "epsilon",
    flip: Annotated[
        str,
        typer.Option(
            metavar="F",
            help="The share of outcomes logged wrongly. 0.3,0.02 gives that of wrong actions and "
            "that of right ones.",
        ),
    ] = "0",
    rounds: Annotated[
        int, typer.Option(metavar="R", help="Log in R rounds, and retrain after each.")
    ] = 1,
    seed: Annotated[int, typer.Option(help="Seeds the order, options and actions.")] = 0,
    head: Annotated[
        str | None, typer.Option(metavar="NAME", help="The head that acts. Default: start.")
    ] = None,
    profile: Profile = None,
    settings: Set = None,
    columns: Map = None,
    encoding: Encoding = None,
    folder: Folder = None,
    log: Annotated[
        str | None,
        typer.Option("--log", metavar="NAME", help="The new log's name. Default: the data set's."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a head over labelled data, and log only whether it was right."""
    from decisiontool.report import logs as pages

    result = open_workspace(ctx, folder, log).simulate(
        dataset,
        n=n,
        options=options,
        epsilon=epsilon,
        rule=rule or "epsilon",
        flip=flip,
        rounds=rounds,
        settings=profile_changes(settings),
        seed=seed,
        head=head,
        profile=profile,
        columns=column_map(columns),
        encoding=encoding,
    )
    show(result, pages.simulated(result), as_json)
    logger = result.settings["logger"]
    start = ["--from", logger] if isinstance(logger, str) else []
    step = ["eval"] if result.rounds else ["train", *start]
    suggest(ctx, *step, log=None if result.current else result.log)


@app.command()
def suspects(
    ctx: typer.Context,
    head: Head = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many to list.")] = 20,
    picks: Annotated[
        bool, typer.Option("--picks", help="List the logger's likely mistakes, and not outcomes.")
    ] = False,
    flip_rate: FlipRate = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """List the logged outcomes, or the logged picks, that are likeliest to be wrong.

    `log outcome ID right|wrong` mends one.
    """
    from decisiontool.report import noise as pages

    result = open_workspace(ctx, folder, log).log_suspects(
        head, top=top, flip_rate=flip_rate, picks=picks
    )
    show(result, pages.suspects(result), as_json)


@app.command("list")
def list_logs(ctx: typer.Context, folder: Folder = None, as_json: Json = False) -> None:
    """List the workspace's logs."""
    from decisiontool.report import logs as pages

    summaries = open_workspace(ctx, folder).list_logs()
    show({"logs": summaries}, pages.listing(summaries), as_json)
    if not summaries:
        suggest(ctx, "log", "simulate", "banking77", "--n", "5000")


@app.command()
def use(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="A name from `log list`.")],
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Choose the log that commands use by default."""
    open_workspace(ctx, folder).use_log(name)
    show({"log": name}, [f"The current log is now {name}."], as_json)


@app.command()
def stats(
    ctx: typer.Context,
    every_option: Annotated[bool, typer.Option("--all", help="List every option.")] = False,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Say what a log holds, and whether it can teach anything."""
    from decisiontool.report import logs as pages

    result = open_workspace(ctx, folder, log).log_stats(**scope(since, until, where))
    show(result, pages.stats(result, every_option), as_json)
    if result.teachable:
        suggest(ctx, "train")


@app.command()
def export(
    ctx: typer.Context,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A file, or - for stdout.")
    ] = "-",
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="jsonl, json, csv, tsv, parquet or dsjson. Default: by the suffix, or jsonl.",
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Write this labelled split, such as test, instead."),
    ] = None,
    sample: Sample = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Write a log's interactions. They never include gold labels."""
    if as_json and output == "-":
        if file_format not in (None, "json"):
            raise InputError(f"--json and --format {file_format} both want stdout. Add --output.")
        file_format = "json"
    result = open_workspace(ctx, folder, log).export_log(
        output, format=file_format, split=split, sample=sample, **scope(since, until, where)
    )
    if output != "-" and as_json:
        show(result, [], as_json)
    elif output != "-":
        say(f"Wrote {result.rows:,} rows of the log {result.log} to {output}.")


@app.command()
def remove(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="A name from `log list`.")],
    yes: Yes = False,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Remove a log, with its outcomes, audit records and runs."""
    from decisiontool.report import housekeeping as pages

    workspace = open_workspace(ctx, folder)
    confirm(pages.what_goes(workspace.remove_log(name, dry_run=True)), yes)
    result = workspace.remove_log(name)
    show(result, [f"Removed {pages.what_goes(result)}."], as_json)
