"""`decisiontool log ...`"""

from typing import Annotated

import typer

from decisiontool.cli import log_import, log_maintenance
from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EncodingFlag,
    FlipRateFlag,
    HeadArgument,
    JsonFlag,
    LogFlag,
    MapFlag,
    ProfileFlag,
    RuleFlag,
    SampleFlag,
    SetFlag,
    SinceFlag,
    UntilFlag,
    WhereFlag,
    WorkspaceFlag,
    YesFlag,
    confirm_removal,
    open_workspace,
    parse_column_map,
    parse_overrides,
    parse_row_filter,
    suggest_next,
)
from decisiontool.errors import InputError

app = typer.Typer(no_args_is_help=True, help="Import, simulate, inspect, export and erase logs.")
app.add_typer(log_import.app)
app.add_typer(log_maintenance.app)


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
    rule: RuleFlag = "epsilon",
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
    profile: ProfileFlag = None,
    settings: SetFlag = None,
    columns: MapFlag = None,
    encoding: EncodingFlag = None,
    folder: WorkspaceFlag = None,
    log: Annotated[
        str | None,
        typer.Option("--log", metavar="NAME", help="The new log's name. Default: the data set's."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a head over labelled data, and log only whether it was right."""
    from decisiontool.report.pages import logs

    result = open_workspace(ctx, folder, log).simulate(
        dataset,
        n=n,
        options=options,
        epsilon=epsilon,
        rule=rule or "epsilon",
        flip=flip,
        rounds=rounds,
        settings=parse_overrides(settings),
        seed=seed,
        head=head,
        profile=profile,
        columns=parse_column_map(columns),
        encoding=encoding,
    )
    print_result(result, logs.describe_simulation(result), as_json)
    logger = result.settings["logger"]
    start = ["--from", logger] if isinstance(logger, str) else []
    step = ["eval"] if result.rounds else ["train", *start]
    suggest_next(ctx, *step, log=None if result.current else result.log)


@app.command()
def suspects(
    ctx: typer.Context,
    head: HeadArgument = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many to list.")] = 20,
    picks: Annotated[
        bool, typer.Option("--picks", help="List the logger's likely mistakes, and not outcomes.")
    ] = False,
    flip_rate: FlipRateFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the logged outcomes, or the logged picks, that are likeliest to be wrong.

    `log outcome ID right|wrong` mends one.
    """
    from decisiontool.report.pages import off_policy

    result = open_workspace(ctx, folder, log).log_suspects(
        head, top=top, flip_rate=flip_rate, picks=picks
    )
    print_result(result, off_policy.describe_suspects(result), as_json)


@app.command("list")
def list_logs(ctx: typer.Context, folder: WorkspaceFlag = None, as_json: JsonFlag = False) -> None:
    """List the workspace's logs."""
    from decisiontool.report.pages import logs

    summaries = open_workspace(ctx, folder).list_logs()
    print_result({"logs": summaries}, logs.describe_logs(summaries), as_json)
    if not summaries:
        suggest_next(ctx, "log", "simulate", "banking77", "--n", "5000")


@app.command()
def use(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="A name from `log list`.")],
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Choose the log that commands use by default."""
    open_workspace(ctx, folder).use_log(name)
    print_result({"log": name}, [f"The current log is now {name}."], as_json)


@app.command()
def stats(
    ctx: typer.Context,
    every_option: Annotated[bool, typer.Option("--all", help="List every option.")] = False,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what a log holds, and whether it can teach anything."""
    from decisiontool.report.pages import logs

    result = open_workspace(ctx, folder, log).log_stats(**parse_row_filter(since, until, where))
    print_result(result, logs.describe_stats(result, every_option), as_json)
    if result.teachable:
        suggest_next(ctx, "train")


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
    sample: SampleFlag = None,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a log's interactions. They never include gold labels."""
    if as_json and output == "-":
        if file_format not in (None, "json"):
            raise InputError(f"--json and --format {file_format} both want stdout. Add --output.")
        file_format = "json"
    result = open_workspace(ctx, folder, log).export_log(
        output,
        format=file_format,
        split=split,
        sample=sample,
        **parse_row_filter(since, until, where),
    )
    if output != "-" and as_json:
        print_result(result, [], as_json)
    elif output != "-":
        print_message(f"Wrote {result.rows:,} rows of the log {result.log} to {output}.")


@app.command()
def remove(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="A name from `log list`.")],
    yes: YesFlag = False,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove a log, with its outcomes, audit records and runs."""
    from decisiontool.report.pages import runs

    workspace = open_workspace(ctx, folder)
    confirm_removal(runs.format_removal_target(workspace.remove_log(name, dry_run=True)), yes)
    result = workspace.remove_log(name)
    print_result(result, [f"Removed {runs.format_removal_target(result)}."], as_json)
