"""The commands that make and choose heads."""

from typing import Annotated

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    AuxiliaryFlag,
    EncodingFlag,
    FlipRateFlag,
    HeadArgument,
    JsonFlag,
    LogFlag,
    MapFlag,
    NameFlag,
    ProfileFlag,
    ReasonFlag,
    ReuseFlag,
    SampleFlag,
    SetFlag,
    SinceFlag,
    UntilFlag,
    WhereFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    parse_overrides,
    parse_row_filter,
    reject_conflicts,
    suggest_next,
)

app = typer.Typer()


@app.command()
def train(
    ctx: typer.Context,
    learner: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="auto, caps-brier, caps-log, positive-sft, full-sft, full-brier, "
            "temperature, doubly-robust, poem, banditnet, kto, ips-caps-log, ips-positive-sft, "
            "reinforce-r-minus-p, reinforce-outcome, reinforce-brier, reinforce-log, soft-target, "
            "or a plugin's. Default: the profile's.",
        ),
    ] = None,
    n: Annotated[
        int | None, typer.Option("--n", help="Use at most this many rows. Default: all.")
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|DATASET",
            help="Learn from labels, in place of the log. `general` makes the general head.",
        ),
    ] = None,
    auxiliary: AuxiliaryFlag = None,
    seed: Annotated[int | None, typer.Option(help="The training seed. Default: 0.")] = None,
    profile: ProfileFlag = None,
    name: NameFlag = None,
    from_head: Annotated[
        str | None, typer.Option("--from", metavar="HEAD", help="Go on from this head.")
    ] = None,
    flip_rate: FlipRateFlag = None,
    folds: Annotated[
        int | None,
        typer.Option(metavar="K", help="Cross-fit in K folds. Default: 5 for auto, and else 1."),
    ] = None,
    several_right: Annotated[
        bool | None,
        typer.Option(
            "--several-right/--one-right",
            help="Learn each option's own chance of success, as for clicks or offers.",
            show_default=False,
        ),
    ] = None,
    epochs: Annotated[float | None, typer.Option(help="Passes over the rows.")] = None,
    steps: Annotated[int | None, typer.Option(help="An exact number of steps instead.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Records in a step.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate.")] = None,
    settings: SetFlag = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the newest interrupted training.")
    ] = False,
    options: Annotated[
        str | None, typer.Option(metavar="K|all", help="How many to offer for rows of --labels.")
    ] = None,
    columns: MapFlag = None,
    encoding: EncodingFlag = None,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    reuse: ReuseFlag = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Learn a calibrated head from a log, and compare it with a baseline.

    The default learner, auto, uses successes, failures, corrections and pending picks, and needs no
    settings. The other learners train by gradient, and keep the checkpoint that held-out rows
    favour. Flags beat the profile.
    """
    from decisiontool.report.pages import training

    flags = {
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    changes = parse_overrides(settings)
    changes |= {f"train.{key}": value for key, value in flags.items() if value is not None}
    result = open_workspace(ctx, folder, log).train(
        learner=learner,
        n=n,
        seed=seed,
        profile=profile,
        name=name,
        from_head=from_head,
        settings=changes,
        flip_rate=flip_rate,
        folds=folds,
        several_right=several_right,
        resume=resume,
        labels=labels,
        auxiliary=auxiliary or (),
        options=options,
        columns=parse_column_map(columns),
        encoding=encoding,
        reuse=reuse,
        **parse_row_filter(since, until, where),
    )
    print_result(result, training.describe_training(result), as_json)
    if auxiliary:
        suggest_next(ctx, "eval", *(word for each in auxiliary for word in ("--auxiliary", each)))
    else:
        suggest_next(ctx, "eval" if result.labelled or result.temperature else "correct")


@app.command()
def select(
    ctx: typer.Context,
    runs: Annotated[
        list[str] | None, typer.Argument(help="Runs to choose among. Default: the newest.")
    ] = None,
    promote: Annotated[
        bool, typer.Option("--promote", help="Make it the live head, which `decide` uses.")
    ] = False,
    policy: Annotated[
        str | None,
        typer.Option(metavar="POLICY", help="Switch to this policy in the same step."),
    ] = None,
    require: Annotated[
        str | None,
        typer.Option(metavar="better", help="Promote only a head that is shown to be better."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Promote even a head that is shown to be worse.")
    ] = False,
    flip_rate: FlipRateFlag = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Undo the last promotion.")] = False,
    reason: ReasonFlag = "",
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank runs or checkpoints with no labels, and promote the best.

    Heads are compared on outcomes that none of them trained on. --promote refuses a head that is
    shown to be worse than the live one, and then exits with 3.
    """
    from decisiontool.report.pages import training

    workspace = open_workspace(ctx, folder, log)
    if rollback:
        gates = {
            "--require": require,
            "--force": force,
            "--flip-rate": flip_rate,
            "--policy": policy,
            "--since, --until or --where": since or until or where,
        }
        reject_conflicts("--rollback", {"--promote": promote, "a run": runs, **gates})
        undone = workspace.rollback(reason=reason)
        now = f"{undone.head} again, under policy {undone.policy}"
        print_result(undone, [f"The live head is {now}, and not {undone.previous}."], as_json)
        return
    result = workspace.select(
        runs or (),
        promote=promote,
        policy=policy,
        require=require,
        force=force,
        reason=reason,
        flip_rate=flip_rate,
        **parse_row_filter(since, until, where),
    )
    print_result(result, training.describe_selection(result, checkpoints=not promote), as_json)
    if result.refused:
        override = " --force overrides this." * ("worse than" in result.refused and not require)
        print_message(f"{result.refused}.{override}", "Not promoted: ", "bold yellow")
        raise typer.Exit(EXIT_CHECK_FAILED)
    if result.promoted:
        suggest_next(ctx, "decide", "some text")
    elif result.run_id is not None and result.verdict != "worse":
        suggest_next(ctx, "select", result.head, "--promote")


@app.command()
def correct(
    ctx: typer.Context,
    head: HeadArgument = None,
    method: Annotated[
        str, typer.Option(metavar="temperature|backward", help="How to correct.")
    ] = "temperature",
    flip_rate: FlipRateFlag = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Fit the temperature on these labels instead."),
    ] = None,
    profile: ProfileFlag = None,
    name: NameFlag = None,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    reuse: ReuseFlag = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Recalibrate a head's confidence, as a new head.

    It estimates how often outcomes are logged wrongly, and fits a temperature through those rates,
    on outcomes that the head wasn't trained on. No answer changes.
    """
    from decisiontool.report.pages import training

    workspace = open_workspace(ctx, folder, log)
    result = workspace.correct(
        head,
        method=method,
        flip_rate=flip_rate,
        name=name,
        labels=labels,
        profile=profile,
        reuse=reuse,
        **parse_row_filter(since, until, where),
    )
    print_result(result, training.describe_calibration(result), as_json)
    suggest_next(ctx, "eval", *[result.parent] * result.worse)


@app.command()
def refine(
    ctx: typer.Context,
    head: HeadArgument = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Default: the head's own labels, or the log."),
    ] = None,
    errors: Annotated[int, typer.Option(help="Train on at most this many errors.")] = 323,
    mine: Annotated[int, typer.Option(help="Look for them in this many training records.")] = 5000,
    sample: SampleFlag = None,
    profile: ProfileFlag = None,
    name: NameFlag = None,
    settings: SetFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a head's top layers on its hardest errors, as a new head.

    It sorts the errors by kind, never looks for them in a test split, and compares the two heads.
    """
    from decisiontool.report.pages import artifacts

    result = open_workspace(ctx, folder, log).refine(
        head,
        labels=labels,
        errors=errors,
        mine=mine,
        sample=sample,
        profile=profile,
        name=name,
        settings=parse_overrides(settings),
    )
    print_result(result, artifacts.describe_refinement(result), as_json)
    suggest_next(ctx, "correct", result.run)


@app.command()
def profiles(
    ctx: typer.Context,
    name: Annotated[
        str | None, typer.Argument(help="Check this profile or file, and show its settings.")
    ] = None,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the profiles, or check one."""
    from decisiontool.report.pages import training

    workspace = open_workspace(ctx, folder)
    if name is None:
        summaries = workspace.list_profiles()
        print_result({"profiles": summaries}, training.describe_profiles(summaries), as_json)
    else:
        summary = workspace.check_profile(name)
        print_result(summary, training.describe_profile(summary), as_json)
