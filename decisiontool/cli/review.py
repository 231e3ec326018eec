"""The `review` commands, in which a person labels the rows that are worth most."""

from typing import Annotated

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.flags import Keywords, Text, argument, flag
from decisiontool.report import pages

app = make_group("Label the few rows that settle an estimate or a threshold.")


def _parse_choice(
    n: Annotated[int, flag("Choose this many rows.", "--n", "N")] = 100,
    purpose: Annotated[
        Text,
        flag(
            "Choose the rows for one purpose. Default: both accuracy and policy.",
            "--for",
            "accuracy|policy|recall|training",
        ),
    ] = None,
) -> Keywords:
    return {"n": n, "purpose": purpose}


ReviewChoice = Annotated[Keywords, flags.FlagGroup(_parse_choice)]


@command(app)
def export(
    cli: Invocation,
    choice: ReviewChoice,
    rows: flags.RowFilter,
    head: flags.HeadArgument = None,
    output: Annotated[
        str, flag("Write the sheet to this file, or to stdout for -.", *flags.OUTPUT)
    ] = "review.csv",
) -> None:
    """Write the rows to a spreadsheet, with a blank column for the labels."""
    cli.reject_shared_stdout(output)
    result = cli.workspace.export_review(output, head, **choice, **rows)
    if output != "-":
        cli.show(result, pages.learning.describe_review_export(result))
        if result.rows:
            cli.suggest("review", "import", output)


@command(app, "import")
def import_review(
    cli: Invocation,
    file: Annotated[str, argument("A sheet from `review export`, with its labels filled in.")],
    *,
    encoding: flags.EncodingFlag = None,
) -> None:
    """Record a sheet's labels as corrections.

    The rows may be in any order. Importing a sheet again records only what has changed.
    """
    result = cli.workspace.import_review(file, encoding=encoding)
    cli.show(result, pages.learning.describe_review(result))
    cli.suggest("learn", "--max-risk", "0.05")
