"""The `data` commands, which list, prepare, check and audit labelled data."""

import shlex
from typing import Annotated

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.console import print_message
from decisiontool.cli.flags import Text, Texts, argument, flag
from decisiontool.report import pages

app = make_group("List, mix and check labelled data, and audit its labels.")
audit = make_group("Estimate how many labels are wrong, from samples.")
app.add_typer(audit, name="audit")


@command(app, "list", log_flag=None)
def list_sources(cli: Invocation) -> None:
    """List the known data sets, with their licences."""
    sources = cli.workspace.list_sources()
    cli.show({"sources": sources}, pages.labels.describe_sources(sources))


@command(app, log_flag=None)
def prepare(
    cli: Invocation,
    mixture: Annotated[str, argument("A TOML file with a [[source]] table for each data set.")],
    output: Annotated[
        Text,
        flag(
            "Write to this folder. Default: the mixture's name without .toml.",
            "--output",
            "-o",
            "DIR",
        ),
    ] = None,
) -> None:
    """Split a mixture into train, development, calibration and test partitions.

    Records that share a passage, an image or any other group stay in one partition. A manifest
    lists what was written.
    """
    result = cli.workspace.prepare_data(mixture, output)
    cli.show(result, pages.labels.describe_preparation(result))
    cli.suggest("train", "--labels", result.path)


@command(app)
def check(
    cli: Invocation,
    input_file: flags.InputFile,
    dataset: Annotated[
        Text, argument("A known name, a Hub id, a file or a folder. Default: the log's labels.")
    ] = None,
    options: Annotated[Text, flag("Offer this many options for each question.", "K|all")] = None,
    drop_duplicates: Annotated[
        bool, flag("Check only the rows that training would keep.", "--drop-duplicates")
    ] = False,
    margin: Annotated[
        float | None, flag("Let the leak probe beat shuffled targets by this much. Default: 0.1.")
    ] = None,
) -> None:
    """Check for duplicates across splits, and for questions that leak their answer.

    The command exits with 3 if either check fails.
    """
    result = cli.workspace.check_data(
        dataset, options=options, drop_duplicates=drop_duplicates, margin=margin, **input_file
    )
    cli.show(result, pages.labels.describe_data_check(result), result.passed)


@command(audit)
def export(
    cli: Invocation,
    heads: Annotated[
        Texts, argument("The heads whose shared errors are sampled. Default: the newest run.")
    ] = None,
    output: flags.OutputFlag = "-",
    split: flags.TestSplitFlag = None,
    uniform: Annotated[int, flag("Draw this many rows uniformly.")] = 50,
    shared_errors: Annotated[int, flag("Draw this many rows that every head gets wrong.")] = 100,
    seed: Annotated[int, flag("Seed both samples.")] = 0,
) -> None:
    """Write two samples for a judge: random rows, and rows that every head gets wrong."""
    cli.reject_shared_stdout(output)
    result = cli.workspace.export_label_audit(
        output, heads or (), split=split, uniform=uniform, shared_errors=shared_errors, seed=seed
    )
    cli.show(result)
    if output != "-" and not cli.as_json:
        print_message(pages.labels.format_audit_export(result))
        print_message(f"decisiontool data audit read {shlex.quote(output)}", "Next: ", "dim")


@command(audit, log_flag=None)
def read(
    cli: Invocation,
    paths: Annotated[list[str], argument("The files of verdicts, one for each judge.", "FILE...")],
    encoding: flags.EncodingFlag = None,
) -> None:
    """Read the judges' verdicts, and estimate the best accuracy that the labels allow."""
    results = [cli.workspace.read_label_audit(path, encoding=encoding) for path in paths]
    cli.show({"audits": results}, pages.labels.describe_label_audits(results))
