"""List and remove runs, check profiles, and maintain the workspace."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from decisiontool.workflows.context import Context, store_errors

if TYPE_CHECKING:
    from decisiontool.workflows.housekeeping import BackedUp, Pruned, Removed, RunSummary
    from decisiontool.workflows.profiles import ProfileSummary


class RunMethods(Context):
    @store_errors()
    def list_runs(self) -> list[RunSummary]:
        """List the log's runs, oldest first, each with its settings and provenance."""
        from decisiontool.workflows.housekeeping import list_runs

        return list_runs(self)

    @store_errors()
    def remove_runs(self, names: str | Sequence[str], *, dry_run: bool = False) -> Removed:
        """Remove runs with their weights and evaluations.

        Raises:
            DecisionToolError: One of the heads is live or in use.
        """
        from decisiontool.workflows.housekeeping import remove_runs

        return remove_runs(self, names, dry_run=dry_run)

    @store_errors()
    def prune(self, *, interrupted: bool = False) -> Pruned:
        """Delete every run's unselected checkpoints.

        Args:
            interrupted: Also delete the interrupted trainings, which can then not be resumed.
        """
        from decisiontool.workflows.housekeeping import prune

        return prune(self, interrupted=interrupted)

    @store_errors()
    def backup(self, destination: str | Path) -> BackedUp:
        """Copy a consistent snapshot of the workspace to a new folder, itself a workspace."""
        from decisiontool.workflows.housekeeping import backup

        return backup(self, destination)

    @store_errors()
    def list_profiles(self) -> list[ProfileSummary]:
        """List the bundled profiles, and the ones in the workspace's `profiles` folder."""
        from decisiontool.workflows.profiles import list_profiles

        return list_profiles(self)

    @store_errors()
    def check_profile(self, name: str) -> ProfileSummary:
        """Load a profile by name or path, and have its head and its learner check their keys."""
        from decisiontool.workflows.profiles import check_profile

        return check_profile(self, name)
