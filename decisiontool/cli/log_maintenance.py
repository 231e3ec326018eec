"""`decisiontool log settle`, `log shadow` and `log erase`"""

from typing import Annotated, Any

import typer

from decisiontool.cli.console import print_result
from decisiontool.cli.shared_flags import (
    JsonFlag,
    LogFlag,
    SinceFlag,
    UntilFlag,
    WhereFlag,
    WorkspaceFlag,
    YesFlag,
    confirm_removal,
    open_workspace,
    parse_row_filter,
)

app = typer.Typer()


@app.command()
def settle(
    ctx: typer.Context,
    time: Annotated[
        str | None, typer.Argument(help="Such as 12h or 3d, or off. Default: show the rule.")
    ] = None,
    infer_right: Annotated[
        bool,
        typer.Option("--infer-right", help="Count a settled row with no complaint as right."),
    ] = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Say how long outcomes take to arrive.

    Younger rows are then kept out of training, selection, estimates and guarantees.
    """
    from decisiontool.report.pages import logs

    result = open_workspace(ctx, folder, log).settle(time, infer_right=infer_right)
    print_result(result, logs.describe_settling(result), as_json)


@app.command()
def shadow(
    ctx: typer.Context,
    head: Annotated[str | None, typer.Argument(help="Only this head's. Default: all.")] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Save each disagreement, with its text."
        ),
    ] = None,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare `decide --shadow` with the system that acted."""
    from decisiontool.report.pages import logs

    workspace = open_workspace(ctx, folder, log)
    result = workspace.shadow_report(head, output=output, **parse_row_filter(since, until, where))
    print_result(result, logs.describe_shadow(result), as_json)


@app.command()
def erase(
    ctx: typer.Context,
    ids: Annotated[list[str] | None, typer.Argument(help="Interactions, by id.")] = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="All of this person's, in every log. May be repeated."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE|DATE", help="All from before, as in 1y or 90d.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: YesFlag = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Erase texts for good, and block their re-import.

    They go from the store, the inbox, caches and evaluations. Ids, actions, outcomes and the audit
    chain stay. It lists the heads and backups that still derive from them.
    """
    from decisiontool.report.pages import logs

    workspace = open_workspace(ctx, folder, log)
    which: dict[str, Any] = {"ids": ids or (), "subject": subject or (), "older_than": older_than}
    if not (dry_run or yes):
        confirm_removal(logs.format_erasure_target(workspace.erase(**which, dry_run=True)), yes)
    result = workspace.erase(**which, dry_run=dry_run)
    print_result(result, logs.describe_erasure(result), as_json)
