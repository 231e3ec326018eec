"""The commands that make and choose heads."""

from typing import Annotated

import typer

from decisiontool.cli.console import say, show
from decisiontool.cli.options import (
    GATE_NOT_MET,
    Auxiliary,
    Encoding,
    FlipRate,
    Folder,
    Head,
    Json,
    Log,
    Map,
    Name,
    Profile,
    Reason,
    Reuse,
    Sample,
    Set,
    Since,
    Until,
    Where,
    column_map,
    open_workspace,
    profile_changes,
    refuse_with,
    scope,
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
    auxiliary: Auxiliary = None,
    seed: Annotated[int | None, typer.Option(help="The training seed. Default: 0.")] = None,
    profile: Profile = None,
    name: Name = None,
    from_head: Annotated[
        str | None, typer.Option("--from", metavar="HEAD", help="Go on from this head.")
    ] = None,
    flip_rate: FlipRate = None,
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
    settings: Set = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the newest interrupted training.")
    ] = False,
    options: Annotated[
        str | None, typer.Option(metavar="K|all", help="How many to offer for rows of --labels.")
    ] = None,
    columns: Map = None,
    encoding: Encoding = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    reuse: Reuse = False,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Learn a calibrated head from a log, and compare it with a baseline.

    The default learner, auto, uses successes, failures, corrections and pending picks, and needs no
    settings. The other learners train by gradient, and keep the checkpoint that held-out rows
    favour. Flags beat the profile.
    """
    from decisiontool.report import runs as pages

    flags = {
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    changes = profile_changes(settings)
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
        columns=column_map(columns),
        encoding=encoding,
        reuse=reuse,
        **scope(since, until, where),
    )
    show(result, pages.trained(result), as_json)
    if auxiliary:
        suggest(ctx, "eval", *(word for each in auxiliary for word in ("--auxiliary", each)))
    else:
        suggest(ctx, "eval" if result.labelled or result.temperature else "correct")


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
    flip_rate: FlipRate = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Undo the last promotion.")] = False,
    reason: Reason = "",
    since: Since = None,
    until: Until = None,
    where: Where = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Rank runs or checkpoints with no labels, and promote the best.

    Heads are compared on outcomes that none of them trained on. --promote refuses a head that is
    shown to be worse than the live one, and then exits with 3.
    """
    from decisiontool.report import runs as pages

    workspace = open_workspace(ctx, folder, log)
    if rollback:
        gates = {
            "--require": require,
            "--force": force,
            "--flip-rate": flip_rate,
            "--policy": policy,
            "--since, --until or --where": since or until or where,
        }
        refuse_with("--rollback", {"--promote": promote, "a run": runs, **gates})
        undone = workspace.rollback(reason=reason)
        now = f"{undone.head} again, under policy {undone.policy}"
        show(undone, [f"The live head is {now}, and not {undone.previous}."], as_json)
        return
    result = workspace.select(
        runs or (),
        promote=promote,
        policy=policy,
        require=require,
        force=force,
        reason=reason,
        flip_rate=flip_rate,
        **scope(since, until, where),
    )
    show(result, pages.selection(result, checkpoints=not promote), as_json)
    if result.refused:
        override = " --force overrides this." * ("worse than" in result.refused and not require)
        say(f"{result.refused}.{override}", "Not promoted: ", "bold yellow")
        raise typer.Exit(GATE_NOT_MET)
    if result.promoted:
        suggest(ctx, "decide", "some text")
    elif result.run_id is not None and result.verdict != "worse":
        suggest(ctx, "select", result.head, "--promote")


@app.command()
def correct(
    ctx: typer.Context,
    head: Head = None,
    method: Annotated[
        str, typer.Option(metavar="temperature|backward", help="How to correct.")
    ] = "temperature",
    flip_rate: FlipRate = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Fit the temperature on these labels instead."),
    ] = None,
    profile: Profile = None,
    name: Name = None,
    since: Since = None,
    until: Until = None,
    where: Where = None,
    reuse: Reuse = False,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Recalibrate a head's confidence, as a new head.

    It estimates how often outcomes are logged wrongly, and fits a temperature through those rates,
    on outcomes that the head wasn't trained on. No answer changes.
    """
    from decisiontool.report import runs as pages

    workspace = open_workspace(ctx, folder, log)
    result = workspace.correct(
        head,
        method=method,
        flip_rate=flip_rate,
        name=name,
        labels=labels,
        profile=profile,
        reuse=reuse,
        **scope(since, until, where),
    )
    show(result, pages.corrected(result), as_json)
    suggest(ctx, "eval", *[result.parent] * result.worse)


@app.command()
def refine(
    ctx: typer.Context,
    head: Head = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Default: the head's own labels, or the log."),
    ] = None,
    errors: Annotated[int, typer.Option(help="Train on at most this many errors.")] = 323,
    mine: Annotated[int, typer.Option(help="Look for them in this many training records.")] = 5000,
    sample: Sample = None,
    profile: Profile = None,
    name: Name = None,
    settings: Set = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Train a head's top layers on its hardest errors, as a new head.

    It sorts the errors by kind, never looks for them in a test split, and compares the two heads.
    """
    from decisiontool.report import deferral as pages

    result = open_workspace(ctx, folder, log).refine(
        head,
        labels=labels,
        errors=errors,
        mine=mine,
        sample=sample,
        profile=profile,
        name=name,
        settings=profile_changes(settings),
    )
    show(result, pages.refined(result), as_json)
    suggest(ctx, "correct", result.run)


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
