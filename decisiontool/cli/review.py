"""The `review` commands, in which a person labels the rows that are worth most."""

import sys
from typing import Annotated, Any

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.flags import Keywords, Text, argument, flag
from decisiontool.cli.help_layout import HeadedCommand, HeadedGroup
from decisiontool.errors import InputError
from decisiontool.report import pages


class _ReviewGroup(HeadedGroup):
    """Runs `label` under the group's own name, unless the first word is another subcommand."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = {"": self.commands.pop("label"), **self.commands}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names_subcommand = bool(args) and args[0] in self.commands
        return super().parse_args(ctx, args if names_subcommand else ["", *args])


class _UnnamedCommand(HeadedCommand):
    def make_context(self, info_name: Any, args: Any, parent: Any = None, **extra: Any) -> Any:
        """Take the group's place, so that usage messages give the command's real name."""
        return super().make_context(parent.info_name, args, parent.parent, **extra)


app = make_group("Label the few rows that settle an estimate or a threshold.", _ReviewGroup)


def _parse_choice(
    n: Annotated[int, flag("Choose this many rows.", "--n", "N")] = 100,
    purpose: Annotated[
        Text,
        flag(
            "Choose the rows for one purpose. Default: both accuracy and policy.",
            "--for",
            "accuracy|policy|recall|llm|training",
        ),
    ] = None,
) -> Keywords:
    return {"n": n, "purpose": purpose}


ReviewChoice = Annotated[Keywords, flags.FlagGroup(_parse_choice)]


@command(app, cls=_UnnamedCommand)
def label(
    cli: Invocation, choice: ReviewChoice, rows: flags.RowFilter, head: flags.HeadArgument = None
) -> None:
    """Label the rows that are worth most, in the terminal. You can stop at any row.

    To label in a spreadsheet instead, run `review export` and then `review import`.
    """
    # The screen is drawn on stderr, so --json can still be piped.
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(
            "A review needs a terminal. Without one, write the rows to a spreadsheet with "
            "`decisiontool review export`."
        )
    session, exit_code = cli.workspace.start_review(head, **choice, **rows), 0
    if len(session):
        from decisiontool.dashboard.review.app import ReviewApp

        screen = ReviewApp(session)
        screen.run()
        exit_code = screen.return_code or 0
    result = session.finish()
    cli.show(result, pages.learning.describe_review(result))
    if result.labelled:
        cli.suggest(*pages.learning.get_command_after_review(result))
    raise typer.Exit(exit_code)


@command(app)
def export(
    cli: Invocation,
    choice: ReviewChoice,
    rows: flags.RowFilter,
    head: flags.HeadArgument = None,
    output: Annotated[
        str, flag("Write the sheet to this CSV or xlsx file, or to stdout for -.", *flags.OUTPUT)
    ] = "review.csv",
) -> None:
    """Write the rows to a spreadsheet, with a blank column for the labels."""
    cli.reject_shared_stdout(output)
    result = cli.workspace.export_review(output, head, **choice, **rows)
    if output != "-":
        cli.show(result, pages.learning.describe_review_export(result))
        if result.rows:
            cli.suggest("review", "import", output)
    elif not result.rows:
        cli.workspace.note(pages.learning.NOTHING_TO_REVIEW)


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
    cli.suggest(*pages.learning.get_command_after_review(result))
