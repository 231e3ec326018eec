"""`decisiontool runs ...` and `decisiontool backup`"""

from typing import Annotated

import typer

from decisiontool.cli.console import print_result
from decisiontool.cli.shared_flags import (
    JsonFlag,
    LogFlag,
    NameFlag,
    WorkspaceFlag,
    YesFlag,
    confirm_removal,
    open_workspace,
    suggest_next,
)

app = typer.Typer(no_args_is_help=True, help="List, remove, export and import heads.")


@app.command("list")
def list_runs(
    ctx: typer.Context, folder: WorkspaceFlag = None, log: LogFlag = None, as_json: JsonFlag = False
) -> None:
    """List the log's runs. --json adds their settings and provenance."""
    from decisiontool.report.pages import runs

    summaries = open_workspace(ctx, folder, log).list_runs()
    print_result({"runs": summaries}, runs.describe_runs(summaries), as_json)


@app.command()
def remove(
    ctx: typer.Context,
    names: Annotated[list[str], typer.Argument(help="Runs, by name or id.")],
    yes: YesFlag = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove runs, with their weights and evaluations."""
    from decisiontool.report.pages import runs

    workspace = open_workspace(ctx, folder, log)
    planned = workspace.remove_runs(names, dry_run=True)
    confirm_removal(runs.format_removal_target(planned), yes)
    # By id, since `latest` may be another run by the time the user has answered.
    result = workspace.remove_runs(planned.run_ids)
    print_result(result, [f"Removed {runs.format_removal_target(result)}."], as_json)


@app.command()
def prune(
    ctx: typer.Context,
    interrupted: Annotated[
        bool, typer.Option("--interrupted", help="Also delete trainings that could be resumed.")
    ] = False,
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete the checkpoints that no run selected."""
    from decisiontool.report.pages import runs

    result = open_workspace(ctx, folder).prune(interrupted=interrupted)
    print_result(result, runs.describe_prune(result), as_json)


@app.command("export")
def export_head(
    ctx: typer.Context,
    head: Annotated[str, typer.Argument(help="A run's name or id, or latest or live.")],
    destination: Annotated[str, typer.Argument(help="A new folder.")],
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a head to a folder, with a model card."""
    result = open_workspace(ctx, folder, log).export_head(head, destination)
    print_result(result, [f"Wrote {result.head} to {result.path}."], as_json)


@app.command("import")
def import_head(
    ctx: typer.Context,
    source: Annotated[str, typer.Argument(help="A folder from `runs export`.")],
    name: NameFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Add an exported head to the log."""
    result = open_workspace(ctx, folder, log).import_head(source, name=name)
    print_result(result, [f"Added {result.head} to the log {result.log}."], as_json)
    suggest_next(ctx, "select", result.head, "--promote")


def backup(
    ctx: typer.Context,
    destination: Annotated[str, typer.Argument(help="A new folder.")],
    folder: WorkspaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy the workspace safely, even while it is in use.

    The copy is a workspace itself: to restore, name it with --workspace or move it into place.
    """
    from decisiontool.report.pages import runs

    result = open_workspace(ctx, folder).backup(destination)
    print_result(result, runs.describe_backup(result), as_json)
