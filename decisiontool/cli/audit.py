"""The `audit` commands, which explain, verify and export recorded decisions."""

from typing import Annotated

from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.console import print_message
from decisiontool.cli.flags import Text, argument, flag
from decisiontool.errors import format_count
from decisiontool.report import pages

app = make_group("Explain a decision, and check that the log's history is unaltered.")


@command(app)
def show(cli: Invocation, id: Annotated[str, argument("The id in the decision's reply.")]) -> None:
    """Explain why a case was decided as it was."""
    result = cli.workspace.show_decision(id)
    cli.show(result, pages.serving.describe_audit_record(result))


@command(app)
def verify(
    cli: Invocation,
    expect: Annotated[
        Text, flag("Also check a chain head that you saved from an earlier run.", "CHAIN_HEAD")
    ] = None,
) -> None:
    """Check the log's decisions, outcomes, heads and policies against its hash chain.

    The command prints the chain's head. If anything was altered, deleted or inserted, the command
    says what differs and exits with 3.
    """
    result = cli.workspace.verify_audit(expect=expect)
    cli.show(result, pages.serving.describe_verification(result, expect), result.passed)


@command(app)
def export(
    cli: Invocation,
    file: Annotated[str, argument("The file to write, or - for stdout.")] = "-",
    file_format: Annotated[
        Text,
        flag("Write this format. Default: by the file's suffix, or jsonl.", "--format", "NAME"),
    ] = None,
    events: Annotated[
        bool, flag("Write the log's events instead, such as promotions and batches of outcomes.")
    ] = False,
) -> None:
    """Write every decision record with its hash. The records contain no states."""
    cli.reject_shared_stdout(file)
    result = cli.workspace.export_audit(file, format=file_format, events=events)
    written = format_count(result.records, "event" if events else "record")
    print_message(f"Wrote {written}, up to {result.chain_head}.")
    cli.show(result)
