"""The commands that make and choose heads: `train`, `select`, `correct`, `refine`, `profiles`."""

from typing import Annotated, Any

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import EXIT_CHECK_FAILED, Invocation, command
from decisiontool.cli.console import print_message
from decisiontool.cli.flags import Keywords, Text, Texts, argument, flag
from decisiontool.cli.log_import import FieldsFlag, FileReading, OutcomeValues, warn_of_invalid_rows
from decisiontool.report import pages

app = typer.Typer()


def _parse_gradient_settings(
    epochs: Annotated[float | None, flag("Pass over the rows this many times.")] = None,
    steps: Annotated[int | None, flag("Take exactly this many steps, instead of --epochs.")] = None,
    batch_size: Annotated[int | None, flag("Use this many records in each step.")] = None,
    learning_rate: Annotated[float | None, flag("Set the peak learning rate.")] = None,
) -> dict[str, Any]:
    values = {
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    return {f"train.{key}": value for key, value in values.items() if value is not None}


@command(app)
def learn(
    cli: Invocation,
    input_file: flags.InputFile,
    outcome_values: OutcomeValues,
    reading: FileReading,
    rows: flags.RowFilter,
    promise: flags.LlmPromise,
    file: Annotated[
        Text, argument("A file of interactions, or - for stdin. Default: use the log as it is.")
    ] = None,
    max_risk: Annotated[
        float | None, flag("Fit a policy with at most this error rate, such as 0.05.", "RATE")
    ] = None,
    activate: Annotated[
        bool, flag("Make the head and its policy live, if they earn it.", "--activate")
    ] = False,
    options: flags.OptionsFlag = None,
    fields: FieldsFlag = None,
    *,
    append: Annotated[bool, flag("Add rows even if the log already has them.", "--append")] = False,
    profile: flags.ProfileFlag = None,
) -> None:
    """Import a log, train a head, judge it, and find when it may act alone.

    Run it again on each new export. The command exits with 3 if no threshold qualifies, or if
    the live policy has broken its limit.
    """
    reading |= (
        input_file | outcome_values | {"options": options, "fields": fields, "append": append}
    )
    if file is None:
        flags.reject_conflicts(
            "A log with no FILE", {"the flags that describe a file": any(reading.values())}
        )
    result = cli.workspace.learn(
        file,
        max_risk=max_risk,
        activate=activate,
        profile=profile,
        **promise,
        **rows,
        **{key: value for key, value in reading.items() if value},
    )
    if result.imported:
        warn_of_invalid_rows(result.imported)
    cli.show(result, pages.learning.describe_learning(result))
    row_flags, head_only = flags.format_row_filter(rows), promise["cascade"] is False
    for words in pages.learning.list_next_commands(result, row_flags, profile, head_only):
        cli.suggest(*words, log=None if result.current else result.log)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)


@command(app)
def train(
    cli: Invocation,
    rows: flags.RowFilter,
    input_file: flags.InputFile,
    gradient: Annotated[dict[str, Any], flags.FlagGroup(_parse_gradient_settings, "Advanced")],
    settings: flags.SettingOverrides,
    name: flags.NameFlag = None,
    profile: flags.ProfileFlag = None,
    labels: Annotated[
        Text,
        flag(
            "Learn from labels instead of the log. `general` makes the general head.",
            "FILE|DATASET",
        ),
    ] = None,
    from_head: Annotated[Text, flag("Start from this head.", "--from", "HEAD")] = None,
    n: Annotated[int | None, flag("Use at most this many rows. Default: all.", "--n")] = None,
    seed: Annotated[int | None, flag("Seed the training. Default: 0.")] = None,
    resume: Annotated[bool, flag("Resume the newest interrupted training.", "--resume")] = False,
    *,
    learner: Annotated[
        Text,
        flag(
            "Use this learner: auto, caps-brier, caps-log, positive-sft, full-sft, full-brier, "
            "temperature, doubly-robust, poem, banditnet, kto, ips-caps-log, ips-positive-sft, "
            "reinforce-r-minus-p, reinforce-outcome, reinforce-brier, reinforce-log, soft-target, "
            "or a plugin's. Default: the profile's learner.",
            "NAME",
        ),
    ] = None,
    flip_rate: flags.FlipRateFlag = None,
    folds: Annotated[
        int | None, flag("Cross-fit in K folds. Default: 5 for auto, otherwise 1.", "K")
    ] = None,
    several_right: Annotated[
        bool | None,
        flag(
            "Learn each option's own chance of success, as for clicks or offers.",
            "--several-right/--one-right",
            show_default=False,
        ),
    ] = None,
    auxiliary: flags.AuxiliaryFlag = None,
    options: Annotated[Text, flag("Offer this many options for rows of --labels.", "K|all")] = None,
    reuse: flags.ReuseFlag = False,
) -> None:
    """Learn a calibrated head from a log, and compare it with a baseline.

    The default learner, auto, uses successes, failures, corrections and pending picks, and needs no
    settings. The other learners train by gradient descent, and keep the checkpoint that does best
    on held-out rows. Flags override the profile.
    """
    result = cli.workspace.train(
        learner=learner,
        n=n,
        seed=seed,
        profile=profile,
        name=name,
        from_head=from_head,
        settings=settings | gradient,
        flip_rate=flip_rate,
        folds=folds,
        several_right=several_right,
        resume=resume,
        labels=labels,
        auxiliary=auxiliary or (),
        options=options,
        reuse=reuse,
        **input_file,
        **rows,
    )
    cli.show(result, pages.training.describe_training(result))
    if auxiliary:
        cli.suggest("eval", *(word for source in auxiliary for word in ("--auxiliary", source)))
    else:
        cli.suggest("eval" if result.labelled or result.temperature else "correct")


@command(app)
def select(
    cli: Invocation,
    rows: flags.RowFilter,
    runs: Annotated[Texts, argument("The runs to choose among. Default: the newest run.")] = None,
    promote: Annotated[
        bool, flag("Make the best head live, so that `decide` uses it.", "--promote")
    ] = False,
    policy: Annotated[Text, flag("Switch to this policy in the same step.", "POLICY")] = None,
    rollback: Annotated[bool, flag("Undo the last promotion.", "--rollback")] = False,
    reason: flags.ReasonFlag = "",
    *,
    require: Annotated[
        Text, flag("Promote only a head that is shown to be better, whatever its policy.", "better")
    ] = None,
    force: Annotated[
        bool, flag("Promote the head whatever the comparison shows.", "--force")
    ] = False,
    flip_rate: flags.FlipRateFlag = None,
) -> None:
    """Rank runs or checkpoints without labels, and promote the best.

    Heads are compared by accuracy, on rows that none of them trained on. --promote needs a head
    that is shown to be better than what acts now, or a fitted --policy that takes more cases than
    the live one. Otherwise it exits with 3.
    """
    choices: Keywords = {"promote": promote, "policy": policy, "require": require, "force": force}
    choices |= {"flip_rate": flip_rate, **rows}
    if rollback:
        flags.reject_conflicts("--rollback", {"a run": runs} | flags.key_by_flag(choices))
        undone = cli.workspace.rollback(reason=reason)
        restored = f"{undone.head} again, under policy {undone.policy}"
        cli.show(undone, [f"The live head is {restored}. It replaces {undone.previous}."])
        return
    result = cli.workspace.select(runs or (), reason=reason, **choices)
    cli.show(result, pages.training.describe_selection(result, checkpoints=not promote))
    if result.refused:
        refusal = pages.training.describe_refusal(result, required=bool(require), policy=policy)
        print_message(refusal, "Not promoted: ", "bold yellow")
        raise typer.Exit(EXIT_CHECK_FAILED)
    if words := pages.training.get_command_after_selection(result):
        cli.suggest(*words)


@command(app)
def correct(
    cli: Invocation,
    rows: flags.RowFilter,
    head: flags.HeadArgument = None,
    flip_rate: flags.FlipRateFlag = None,
    labels: Annotated[
        Text, flag("Fit the temperature on these labels instead of the log.", "FILE|DATASET")
    ] = None,
    name: flags.NameFlag = None,
    *,
    method: Annotated[str, flag("Correct by this method.", "temperature|backward")] = "temperature",
    profile: flags.ProfileFlag = None,
    reuse: flags.ReuseFlag = False,
) -> None:
    """Recalibrate a head's confidence, and save the result as a new head.

    The command estimates how often outcomes are logged wrongly. It then fits a temperature that
    allows for those rates, on outcomes that the head wasn't trained on. No answer changes.
    """
    result = cli.workspace.correct(
        head,
        method=method,
        flip_rate=flip_rate,
        name=name,
        labels=labels,
        profile=profile,
        reuse=reuse,
        **rows,
    )
    cli.show(result, pages.training.describe_calibration(result))
    cli.suggest("eval", *([result.parent] if result.worse else []))


@command(app)
def refine(
    cli: Invocation,
    settings: flags.SettingOverrides,
    head: flags.HeadArgument = None,
    labels: Annotated[
        Text,
        flag("Find errors in these labels. Default: the head's own, or the log.", "FILE|DATASET"),
    ] = None,
    errors: Annotated[int, flag("Train on at most this many errors.")] = 323,
    mine: Annotated[int, flag("Look for errors in this many training records.")] = 5000,
    sample: flags.SampleFlag = None,
    profile: flags.ProfileFlag = None,
    name: flags.NameFlag = None,
) -> None:
    """Train a head's top layers on its hardest errors, as a new head.

    The command sorts the errors by kind, and compares the new head with the old one. It never
    looks for errors in a test split.
    """
    result = cli.workspace.refine(
        head,
        labels=labels,
        errors=errors,
        mine=mine,
        sample=sample,
        profile=profile,
        name=name,
        settings=settings,
    )
    cli.show(result, pages.artifacts.describe_refinement(result))
    cli.suggest("correct", result.run)


@command(app, log_flag=None)
def profiles(
    cli: Invocation,
    name: Annotated[
        Text, argument("A profile or file to check and show. Default: list them all.")
    ] = None,
) -> None:
    """List the profiles, or check one."""
    if name is None:
        summaries = cli.workspace.list_profiles()
        cli.show({"profiles": summaries}, pages.training.describe_profiles(summaries))
    else:
        summary = cli.workspace.check_profile(name)
        cli.show(summary, pages.training.describe_profile(summary))
