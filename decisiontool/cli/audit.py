"""`decisiontool audit`"""

from typing import Annotated

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    JsonFlag,
    LogFlag,
    WorkspaceFlag,
    open_workspace,
)
from decisiontool.errors import InputError, format_count

app = typer.Typer(help="Explain a decision, and check that none was altered.", no_args_is_help=True)


@app.command("show")
def show_decision(
    ctx: typer.Context,
    id: Annotated[str, typer.Argument(help="The id in the decision's reply.")],
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Say why a case was decided as it was."""
    from decisiontool.report.pages import serving

    result = open_workspace(ctx, folder, log).show_decision(id)
    print_result(result, serving.describe_audit_record(result), as_json)


@app.command()
def verify(
    ctx: typer.Context,
    expect: Annotated[
        str | None,
        typer.Option(
            metavar="CHAIN_HEAD", help="One that was printed earlier, and kept elsewhere."
        ),
    ] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the hash chain, and print its head.

    It names the first record that is altered or missing, and then exits with 3.
    """
    from decisiontool.report.pages import serving

    result = open_workspace(ctx, folder, log).verify_audit(expect=expect)
    print_result(result, serving.describe_verification(result), as_json)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)


@app.command()
def export(
    ctx: typer.Context,
    file: Annotated[str, typer.Argument(help="A file, or - for stdout.")] = "-",
    file_format: Annotated[
        str | None, typer.Option("--format", metavar="NAME", help="Default: by suffix, or jsonl.")
    ] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write every record with its hash. No state goes into it."""
    if as_json and file == "-":
        raise InputError("The records go to stdout, so --json needs a file's name for them.")
    result = open_workspace(ctx, folder, log).export_audit(file, format=file_format)
    print_message(f"Wrote {format_count(result.records, 'record')}, up to {result.chain_head}.")
    if as_json:
        print_result(result, (), as_json)
