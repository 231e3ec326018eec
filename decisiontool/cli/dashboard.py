"""The `dashboard` command, which starts the interactive terminal application."""

import gc
import sys
from enum import StrEnum
from typing import Annotated

import typer

from decisiontool.cli.command import Invocation, command
from decisiontool.cli.flags import TestSplitFlag, flag
from decisiontool.errors import InputError

app = typer.Typer()


class DashboardTheme(StrEnum):
    DARK = "dark"
    LIGHT = "light"


@command(app, has_output=False)
def dashboard(
    cli: Invocation,
    split: TestSplitFlag = None,
    theme: Annotated[
        DashboardTheme, flag("Use this colour theme.", envvar="DECISIONTOOL_THEME")
    ] = DashboardTheme.DARK,
) -> None:
    """Compare heads and choose a threshold interactively. Press ? there for help."""
    from decisiontool.evaluation.comparison import leaderboard

    leaderboard.check_log_and_split(cli.workspace, split)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError(
            "The dashboard needs a terminal. Without one, use `report --output FILE.html`."
        )
    # With the dashboard imported, a full garbage collection stops every thread for 100 ms, possibly
    # while a worker holds the store's lock. So collect less often, and skip the imported modules.
    gc.set_threshold(20_000)
    from decisiontool.dashboard.app import Dashboard

    gc.freeze()
    application = Dashboard(cli.workspace, split, theme)
    application.run()
    raise typer.Exit(application.return_code or 0)
