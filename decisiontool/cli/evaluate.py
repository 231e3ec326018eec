"""The commands that measure heads: `demo` and `eval`."""

from typing import Annotated

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command
from decisiontool.cli.flags import OUTPUT, Keywords, Text, Texts, flag
from decisiontool.errors import InputError
from decisiontool.report import pages

app = typer.Typer()


@command(app)
def demo(
    cli: Invocation,
    data: Annotated[
        Text, flag("Use this data set. Default: banking77, or else the bundled sample.", "DATASET")
    ] = None,
    n: Annotated[int, flag("Log at most this many interactions.", "--n")] = 5000,
    quick: Annotated[
        bool, flag("Train one seed, and skip the policy and the decisions.", "--quick")
    ] = False,
    profile: flags.ProfileFlag = None,
) -> None:
    """Simulate a log, train on it, and show what its failures add."""
    result = cli.workspace.demo(dataset=data, n=n, profile=profile, quick=quick)
    cli.show(result, pages.evaluation.describe_demo(result))
    cli.suggest("dashboard", log=None if result.current else result.log)


@command(app, "eval")
def evaluate(
    cli: Invocation,
    rows: flags.RowFilter,
    input_file: flags.InputFile,
    head: flags.HeadArgument = None,
    data: Annotated[
        Text, flag("Evaluate on these labelled rows. Default: the log's splits.", "FILE|DATASET")
    ] = None,
    split: Annotated[
        Text, flag("Use this split. Default: test. To choose settings, use unlogged.", "NAME")
    ] = None,
    all_heads: Annotated[bool, flag("Evaluate start and every run.", "--all")] = False,
    off_policy: Annotated[
        bool, flag("Estimate from logged outcomes, without labels.", "--off-policy")
    ] = False,
    by: Annotated[
        Texts, flag("Break the result down by a field of meta. May be repeated.", "FIELD")
    ] = None,
    output: Annotated[Text, flag("Save each record's probabilities.", *OUTPUT)] = None,
    *,
    options: flags.DataOptionsFlag = None,
    predictions: Annotated[
        Text, flag("Evaluate any model's probabilities instead of a head.", "FILE")
    ] = None,
    name: Annotated[
        Text, flag("Store the --predictions under this name.", "--name", "NAME")
    ] = None,
    flip_rate: flags.FlipRateFlag = None,
    auxiliary: flags.AuxiliaryFlag = None,
    sample: flags.SampleFlag = None,
    last: Annotated[
        bool, flag("Use the run's last checkpoint instead of the selected one.", "--last")
    ] = False,
    full: Annotated[
        bool, flag("Also measure option-order sensitivity, speed and peak memory.", "--full")
    ] = False,
    profile: flags.ProfileFlag = None,
) -> None:
    """Measure a head's accuracy and calibration, with 95% intervals.

    If the log has no labels, or with --off-policy, the figures are estimated from logged outcomes
    that the head wasn't trained on. --auxiliary validates a channel so that policies can use it.
    """
    single: Keywords = {"data": data, "options": options, "output": output, "profile": profile}
    single |= {"last": last, "full": full, "by": by or ()}
    estimation: Keywords = {"off_policy": off_policy, "flip_rate": flip_rate}
    head_flags = {"a head": head, "--sample": sample is not None} | flags.key_by_flag(single)
    if auxiliary:
        others = flags.key_by_flag(single | estimation | rows) | {"--map": input_file["columns"]}
        flags.reject_conflicts(
            "--auxiliary", others | {"--predictions": predictions, "--all": all_heads}
        )
        channels = cli.workspace.validate_channels(auxiliary, head, split=split, sample=sample)
        return cli.show({"channels": channels}, pages.artifacts.describe_channels(channels))
    if predictions is not None:
        others = flags.key_by_flag(rows) | {"--split": split, "--all": all_heads}
        flags.reject_conflicts("--predictions", head_flags | others)
        result = cli.workspace.evaluate_predictions(
            predictions, name=name, **input_file, **estimation
        )
    elif name is not None:
        raise InputError("--name goes with --predictions, which is missing.")
    elif all_heads:
        others = {"--map": input_file["columns"], "--encoding": input_file["encoding"]}
        flags.reject_conflicts("--all", head_flags | others)
        results = cli.workspace.evaluate_all(split=split, **estimation, **rows)
        cli.show({"evaluations": results}, pages.evaluation.describe_evaluations(results))
        return cli.suggest("report")
    elif output == "-":
        raise InputError("The metrics go to stdout, so --output needs a file's name.")
    else:
        result = cli.workspace.evaluate(
            head, split=split, sample=sample, **single, **input_file, **estimation, **rows
        )
    cli.show(result, pages.evaluation.describe_evaluation(result))
    return cli.suggest(*pages.evaluation.get_command_after_evaluation(result))
