"""`decisiontool dashboard`"""

import gc
import sys
from enum import StrEnum
from typing import Annotated

import typer

from decisiontool.cli.shared_flags import LogFlag, WorkspaceFlag, open_workspace
from decisiontool.errors import InputError

app = typer.Typer()


class DashboardTheme(StrEnum):
    DARK = "dark"
    LIGHT = "light"


@app.command()
def dashboard(
    ctx: typer.Context,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The rows to judge by. Default: test.")
    ] = None,
    theme: Annotated[
        DashboardTheme, typer.Option(envvar="DECISIONTOOL_THEME")
    ] = DashboardTheme.DARK,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
) -> None:
    """Compare heads and choose a threshold, in the terminal. Press ? there for help."""
    from decisiontool.evaluation.comparison import leaderboard

    workspace = open_workspace(ctx, folder, log)
    leaderboard.check_log_and_split(workspace, split)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("The dashboard needs a terminal. `report --output FILE.html` doesn't.")
    # Python's search for garbage stops every thread, for 100 ms once all this is imported, and a
    # worker may be holding the store just then. So it runs less often, and skips the modules.
    gc.set_threshold(20_000)
    from decisiontool.dashboard.app import Dashboard

    gc.freeze()
    shown = Dashboard(workspace, split, theme)
    shown.run()
    raise typer.Exit(shown.return_code or 0)
