"""The `learn` command, which goes from a user's file to an answer."""

from typing import Annotated

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import EXIT_CHECK_FAILED, Invocation, command
from decisiontool.cli.flags import Text, argument, flag
from decisiontool.cli.log_import import FieldsFlag, FileReading, OutcomeValues, warn_of_invalid_rows
from decisiontool.report import pages

app = typer.Typer()


@command(app)
def learn(
    cli: Invocation,
    input_file: flags.InputFile,
    outcome_values: OutcomeValues,
    reading: FileReading,
    rows: flags.RowFilter,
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
        **rows,
        **{key: value for key, value in reading.items() if value},
    )
    if result.imported:
        warn_of_invalid_rows(result.imported)
    cli.show(result, pages.learning.describe_learning(result))
    for words in pages.learning.list_next_commands(result):
        cli.suggest(*words, log=None if result.current else result.log)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)
