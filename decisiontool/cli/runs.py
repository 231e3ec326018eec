"""`decisiontool runs ...` and `decisiontool backup`"""

from typing import Annotated

import typer

from decisiontool.cli.console import show
from decisiontool.cli.options import (
    Folder,
    Json,
    Log,
    Name,
    Yes,
    confirm,
    open_workspace,
    suggest,
)

app = typer.Typer(no_args_is_help=True, help="List, remove, export and import heads.")


@app.command("list")
def list_runs(
    ctx: typer.Context, folder: Folder = None, log: Log = None, as_json: Json = False
) -> None:
    """List the log's runs. --json adds their settings and provenance."""
    from decisiontool.report import housekeeping as pages

    summaries = open_workspace(ctx, folder, log).list_runs()
    show({"runs": summaries}, pages.runs(summaries), as_json)


@app.command()
def remove(
    ctx: typer.Context,
    names: Annotated[list[str], typer.Argument(help="Runs, by name or id.")],
    yes: Yes = False,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Remove runs, with their weights and evaluations."""
    from decisiontool.report import housekeeping as pages

    workspace = open_workspace(ctx, folder, log)
    planned = workspace.remove_runs(names, dry_run=True)
    confirm(pages.what_goes(planned), yes)
    # By id, since `latest` may be another run by the time the user has answered.
    result = workspace.remove_runs(planned.run_ids)
    show(result, [f"Removed {pages.what_goes(result)}."], as_json)


@app.command()
def prune(
    ctx: typer.Context,
    interrupted: Annotated[
        bool, typer.Option("--interrupted", help="Also delete trainings that could be resumed.")
    ] = False,
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Delete the checkpoints that no run selected."""
    from decisiontool.report import housekeeping as pages

    result = open_workspace(ctx, folder).prune(interrupted=interrupted)
    show(result, pages.pruned(result), as_json)


@app.command("export")
def export_head(
    ctx: typer.Context,
    head: Annotated[str, typer.Argument(help="A run's name or id, or latest or live.")],
    destination: Annotated[str, typer.Argument(help="A new folder.")],
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Write a head to a folder, with a model card."""
    result = open_workspace(ctx, folder, log).export_head(head, destination)
    show(result, [f"Wrote {result.head} to {result.path}."], as_json)


@app.command("import")
def import_head(
    ctx: typer.Context,
    source: Annotated[str, typer.Argument(help="A folder from `runs export`.")],
    name: Name = None,
    folder: Folder = None,
    log: Log = None,
    as_json: Json = False,
) -> None:
    """Add an exported head to the log."""
    result = open_workspace(ctx, folder, log).import_head(source, name=name)
    show(result, [f"Added {result.head} to the log {result.log}."], as_json)
    suggest(ctx, "select", result.head, "--promote")


def backup(
    ctx: typer.Context,
    destination: Annotated[str, typer.Argument(help="A new folder.")],
    folder: Folder = None,
    as_json: Json = False,
) -> None:
    """Copy the workspace safely, even while it is in use.

    The copy is a workspace itself: to restore, name it with --workspace or move it into place.
    """
    from decisiontool.report import housekeeping as pages

    result = open_workspace(ctx, folder).backup(destination)
    show(result, pages.backed_up(result), as_json)
