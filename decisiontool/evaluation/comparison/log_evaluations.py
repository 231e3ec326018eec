"""Reads a log's stored evaluations with their runs, and groups them by rows and by recipe."""

from dataclasses import dataclass

from decisiontool.runs import seed_groups
from decisiontool_store.logs import Log
from decisiontool_store.sql import Db
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run


@dataclass(frozen=True)
class LogEvaluations:
    """The evaluations of one log, and those that belong to no log, oldest first."""

    labelled: list[Evaluation]
    estimates: list[Evaluation]
    runs: dict[str, Run]
    """Every run of the workspace by id, oldest first. A log can evaluate another log's run."""

    @classmethod
    def read(cls, db: Db, log: Log | None) -> "LogEvaluations":
        log_id = log.log_id if log else None
        labelled, estimates = (evaluations.list_all(db, log_id, k) for k in evaluations.KINDS)
        return cls(labelled, estimates, {run.run_id: run for run in runs.list_all(db)})

    def get_run(self, evaluation: Evaluation) -> Run | None:
        return self.runs.get(evaluation.run_id or "")

    def group_by_rows(self, split: str | None = None) -> dict[str, list[Evaluation]]:
        """Group the labelled evaluations by the rows they cover, under each set's display name."""
        sets = seed_groups.group_by_data_hash(
            [evaluation for evaluation in self.labelled if split in (None, evaluation.split)]
        )
        return {name: sets[key] for key, name in seed_groups.name_evaluation_sets(sets).items()}

    def group_by_recipe(self, split: str | None = None) -> dict[str, list[seed_groups.SeedGroup]]:
        """Divide each group of `group_by_rows` into recipes, with one evaluation for each seed."""
        sets = self.group_by_rows(split)
        return {name: seed_groups.group_seeds(group, self.runs) for name, group in sets.items()}
