"""The commands that say how good heads are."""

from typing import Annotated, Any

import typer

from decisiontool.cli.console import print_result
from decisiontool.cli.shared_flags import (
    AuxiliaryFlag,
    EncodingFlag,
    FlipRateFlag,
    HeadArgument,
    JsonFlag,
    LogFlag,
    MapFlag,
    ProfileFlag,
    SampleFlag,
    SinceFlag,
    UntilFlag,
    WhereFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    parse_row_filter,
    reject_conflicts,
    suggest_next,
)
from decisiontool.errors import InputError

app = typer.Typer()


@app.command()
def demo(
    ctx: typer.Context,
    data: Annotated[
        str | None,
        typer.Option(metavar="DATASET", help="Default: banking77, or else the bundled sample."),
    ] = None,
    n: Annotated[int, typer.Option("--n", help="Interactions to log, at most.")] = 5000,
    quick: Annotated[
        bool, typer.Option("--quick", help="Only one seed, and no policy or decisions.")
    ] = False,
    profile: ProfileFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the whole loop, and see what a log's failures are worth."""
    from decisiontool.report.pages import evaluation

    result = open_workspace(ctx, folder, log).demo(dataset=data, n=n, profile=profile, quick=quick)
    print_result(result, evaluation.describe_demo(result), as_json)
    suggest_next(ctx, "dashboard", log=None if result.current else result.log)


@app.command("eval")
def evaluate(
    ctx: typer.Context,
    head: HeadArgument = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Labelled rows. Default: the log's own splits."),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: test. To choose settings, use unlogged."),
    ] = None,
    options: Annotated[
        str | None, typer.Option(metavar="K|all|a,b,c", help="What to offer for rows of --data.")
    ] = None,
    predictions: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Judge any model's probabilities, in place of a head."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A name for --predictions.")
    ] = None,
    off_policy: Annotated[
        bool, typer.Option("--off-policy", help="Estimate from logged outcomes, with no labels.")
    ] = False,
    flip_rate: FlipRateFlag = None,
    auxiliary: AuxiliaryFlag = None,
    sample: SampleFlag = None,
    last: Annotated[
        bool, typer.Option("--last", help="The run's last checkpoint, not the selected one.")
    ] = False,
    full: Annotated[
        bool,
        typer.Option(
            "--full", help="Add option-order sensitivity, latency, throughput and peak memory."
        ),
    ] = False,
    every: Annotated[bool, typer.Option("--all", help="Evaluate start and every run.")] = False,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save each record's probabilities."),
    ] = None,
    profile: ProfileFlag = None,
    columns: MapFlag = None,
    encoding: EncodingFlag = None,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Break it down by a field of meta. May be repeated."),
    ] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a head, with 95% intervals.

    Where the log has no labels, or with --off-policy, it estimates from the logged outcomes that
    the head wasn't trained on. With --auxiliary, it validates a channel for policies to use.
    """
    from decisiontool.report.pages import evaluation

    workspace, mapped = open_workspace(ctx, folder, log), parse_column_map(columns)
    for_one = {
        "a head": head,
        "--data": data,
        "--options": options,
        "--output": output,
        "--profile": profile,
        "--sample": sample is not None,
        "--last": last,
        "--full": full,
        "--by": by,
    }
    logged: dict[str, Any] = {"off_policy": off_policy, "flip_rate": flip_rate}
    rows = parse_row_filter(since, until, where)
    narrowed = {f"--{name}": value for name, value in rows.items()}
    if auxiliary:
        from decisiontool.report.pages import artifacts

        others = {k: v for k, v in for_one.items() if k not in ("a head", "--sample")}
        others |= {"--predictions": predictions, "--all": every, "--off-policy": off_policy}
        reject_conflicts(
            "--auxiliary", others | narrowed | {"--map": mapped, "--flip-rate": flip_rate}
        )
        judged = workspace.validate_channels(auxiliary, head, split=split, sample=sample)
        return print_result({"channels": judged}, artifacts.describe_channels(judged), as_json)
    if predictions is not None:
        reject_conflicts("--predictions", for_one | narrowed | {"--split": split, "--all": every})
        result = workspace.evaluate_predictions(
            predictions, name=name, columns=mapped, encoding=encoding, **logged
        )
    elif name is not None:
        raise InputError("--name names the file given to --predictions, which is missing.")
    elif every:
        reject_conflicts("--all", for_one | {"--map": mapped, "--encoding": encoding})
        results = workspace.evaluate_all(split=split, **logged, **rows)
        print_result({"evaluations": results}, evaluation.describe_evaluations(results), as_json)
        return suggest_next(ctx, "report")
    elif output == "-":
        raise InputError("The metrics go to stdout, so --output needs a file's name.")
    else:
        result = workspace.evaluate(
            head,
            data=data,
            split=split,
            options=options,
            profile=profile,
            columns=mapped,
            encoding=encoding,
            output=output,
            sample=sample,
            last=last,
            full=full,
            by=by or (),
            **logged,
            **rows,
        )
    print_result(result, evaluation.describe_evaluation(result), as_json)
    return suggest_next(ctx, "report")
