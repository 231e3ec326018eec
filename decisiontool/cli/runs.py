"""The commands that manage stored heads: the `runs` group, and `backup`."""

from typing import Annotated

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.flags import argument, flag
from decisiontool.report import pages

app = make_group("List, remove, export and import heads.")
top_level = typer.Typer()

DestinationArgument = Annotated[str, argument("The folder to create.")]


@command(app, "list")
def list_runs(cli: Invocation) -> None:
    """List the log's runs. --json adds their settings and provenance."""
    summaries = cli.workspace.list_runs()
    cli.show({"runs": summaries}, pages.runs.describe_runs(summaries))


@command(app)
def remove(
    cli: Invocation,
    names: Annotated[list[str], argument("The names or ids of the runs.")],
    yes: flags.YesFlag = False,
) -> None:
    """Remove runs, with their weights and evaluations."""
    planned = cli.workspace.remove_runs(names, dry_run=True)
    flags.confirm_removal(pages.runs.format_removal_target(planned), yes)
    # Remove by id, because `latest` may name another run by the time the user has answered.
    result = cli.workspace.remove_runs(planned.run_ids)
    cli.show(result, [f"Removed {pages.runs.format_removal_target(result)}."])


@command(app, log_flag=None)
def prune(
    cli: Invocation,
    interrupted: Annotated[
        bool, flag("Also delete trainings that could be resumed.", "--interrupted")
    ] = False,
) -> None:
    """Delete the checkpoints that no run selected."""
    result = cli.workspace.prune(interrupted=interrupted)
    cli.show(result, pages.runs.describe_prune(result))


@command(app, "export")
def export_head(
    cli: Invocation,
    head: Annotated[str, argument("A run's name or id, or latest or live.")],
    destination: DestinationArgument,
    runtime: Annotated[
        bool, flag("Add the models and the policy, for decisiontool_runtime.", "--runtime")
    ] = False,
    policy: Annotated[
        str | None, flag("With --runtime, the policy. Default: the head's own.", "POLICY")
    ] = None,
) -> None:
    """Write a head to a folder, with a model card."""
    result = cli.workspace.export_head(head, destination, runtime=runtime, policy=policy)
    under = "" if result.policy is None else f", with its models and policy {result.policy},"
    cli.show(result, [f"Wrote {result.head}{under} to {result.path}."])


@command(app, "import")
def import_head(
    cli: Invocation,
    source: Annotated[str, argument("A folder that `runs export` wrote.")],
    name: flags.NameFlag = None,
    independent: Annotated[
        bool, flag("State that none of this workspace's rows trained the head.", "--independent")
    ] = False,
) -> None:
    """Add an exported head to the log.

    A head from elsewhere may have trained on older rows, so without --independent only rows from
    after the import judge it.
    """
    result = cli.workspace.import_head(source, name=name, independent=independent)
    cli.show(result, [f"Added {result.head} to the log '{result.log}'."])
    cli.suggest("select", result.head, "--promote")


@command(top_level, log_flag=None)
def backup(cli: Invocation, destination: DestinationArgument) -> None:
    """Copy the workspace safely, even while it is in use.

    The copy is a workspace itself. To restore it, name it with --workspace or move it into place.
    """
    result = cli.workspace.backup(destination)
    cli.show(result, pages.runs.describe_backup(result))
