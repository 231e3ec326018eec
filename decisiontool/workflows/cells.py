"""Carrying out a study's cells.

Each log and run is named by a hash of all that makes it. So what exists is found by its name, and
studies that have a cell in common share it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from decisiontool import profiles, provenance, registry
from decisiontool.errors import DecisionToolError, first_line
from decisiontool.studies import START, Cell, Changes, Checkpoint, Study
from decisiontool.workflows import (
    correct,
    evaluate,
    heads,
    results,
    simulate,
    train,
)
from decisiontool.workflows.context import Context, free_name, reading, writing
from decisiontool.workflows.labels import DatasetSpec
from decisiontool.workflows.naming import CORRECTED
from decisiontool.workflows.splits import Labelled
from decisiontool.workflows.study_data import StudyData
from decisiontool.workflows.turns import Turns
from decisiontool_store import evaluations, logs, runs
from decisiontool_store.runs import Run

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """Where a cell's results are, as far as it has got."""

    log: logs.Log | None = None
    run: Run | None = None
    finished: bool = False


class Cells:
    def __init__(self, context: Context, study: Study, data: StudyData, turns: Turns) -> None:
        self._context, self._study, self._data, self._turns = context, study, data, turns
        self._failures: dict[str, str] = {}

    def recipe(self, cell: Cell, changes: Changes) -> profiles.Profile:
        own = {key: value for key, value in changes.items() if not key.startswith("labels.")}
        if cell.arm.learner != START:
            registry.require("learner", cell.arm.learner)
            own |= {"train.learner": cell.arm.learner, "train.seed": cell.seed}
        return profiles.load(cell.arm.profile, self._context.path, own)

    def carry_out(
        self, cell: Cell, changes: Changes, needs: list[tuple[Checkpoint, str]], *, make: bool
    ) -> Place:
        """Make whatever the cell still lacks; without `make`, only find what it has."""
        start = self._start(cell, changes, make) if self._study.labels else None
        if self._study.labels and start is None:
            return Place()
        log = self._log(cell, changes, start, make)
        if log is None:
            return Place()
        run = self._run(cell, changes, log, start, make)
        if run is None:
            return Place(log)
        with self._turns.alone_on(run.run_id):
            done = all(
                self._evaluated(log, run, head, self._data.rows(split, cell.arm.draw), make)
                for head, split in needs
            )
        return Place(log, run, done)

    def _start(self, cell: Cell, changes: Changes, make: bool) -> Run | None:
        """The general head: the logger's one, or else one for each seed."""
        seed = 0 if self._study.data else cell.seed
        own = {k: v for k, v in changes.items() if k.startswith(("head.", "labels."))}
        if "train.micro_batch_size" in changes:  # What memory allows is the same for both.
            own.setdefault("labels.micro_batch_size", changes["train.micro_batch_size"])
        profile = profiles.load(cell.arm.profile, self._context.path, own | {"labels.seed": seed})
        title = f"{self._data.posed_labels.name}-{profile.name}-s{seed}"
        name = _named(title, _tables(profile.on_labels()), self._study.labels_n)
        config = self._on_labels(
            train.TrainConfig(
                name=name, profile=cell.arm.profile, seed=seed, n=self._study.labels_n, settings=own
            )
        )
        if make and self._find_log(self._home()) is None:
            # Marked as simulated, so that a user's later import makes a log of its own.
            with writing(self._context) as db:
                settings = {"labels": self._data.posed_labels.name}
                logs.create(db, self._home(), simulated=True, settings=settings)
        find = partial(self._trained, self._home(), config, make)
        return self._shared(name, find) if make else find()

    def _home(self) -> str:
        return _named(self._data.posed_labels.name, [split.sha256 for split in self._data.taught])

    def _on_labels(self, config: train.TrainConfig) -> train.TrainConfig:
        source = self._data.whole_labels
        labels = DatasetSpec(source.data, options=source.options)
        return replace(config, labels=labels, exclude=self._data.excluded)

    def _log(self, cell: Cell, changes: Changes, start: Run | None, make: bool) -> logs.Log | None:
        study, arm = self._study, cell.arm
        if not study.data:
            return self._find_log(self._home())
        logger = start.run_id if start else self.recipe(cell, changes).recipe.head
        title = self._data.name + f"-flip{arm.flip:g}" * bool(arm.flip)
        rows = [split.sha256 for split in self._data.of_log(arm.draw).values()]
        name = _named(title, rows, study.epsilon, arm.flip, arm.draw, logger)
        config = simulate.SimulateConfig(
            n=self._data.log_size,
            epsilon=study.epsilon,
            flip=arm.flip,
            seed=arm.draw,
            head=start.run_id if start else None,
            profile=arm.profile,
            settings={k: v for k, v in changes.items() if k.startswith("head.")},
            switch=False,
        )
        data = DatasetSpec(study.data, options=study.options)
        make_log = partial(simulate.simulate, self._context.derived(name), data, config)
        if make:
            self._shared(name, lambda: self._find_log(name) or make_log())
        return self._find_log(name)

    def _run(
        self, cell: Cell, changes: Changes, log: logs.Log, start: Run | None, make: bool
    ) -> Run | None:
        arm, profile = cell.arm, self.recipe(cell, changes)
        if arm.learner == START:
            find = heads.start_run if make else heads.existing_start
            return start or find(self._context, log, profile)
        n = arm.n or (log.settings["n"] if self._study.data else None)
        title = arm.learner + (f"-n{n}" if n else "") + f"-s{cell.seed}"
        name = _named(title, _tables(profile), start and start.run_id)
        config = train.TrainConfig(
            name=name,
            profile=arm.profile,
            from_head=start.run_id if start else None,
            learner=arm.learner,
            seed=cell.seed,
            n=n,
            settings={k: v for k, v in changes.items() if not k.startswith("labels.")},
        )
        if not self._study.data:
            config = self._on_labels(config)
        with self._turns.alone_on((log.name, name)):
            return self._trained(log.name, config, make)

    def _trained(self, log_name: str, config: train.TrainConfig, make: bool) -> Run | None:
        log = self._find_log(log_name)
        if (run := self._find_run(log, config.name)) or not make:
            return run
        train.train_or_resume(self._context.derived(log_name), log, config)
        return self._find_run(self._find_log(log_name), config.name)

    def _evaluated(
        self, log: logs.Log, run: Run, head: Checkpoint, rows: Labelled, make: bool
    ) -> bool:
        context = self._context.derived(log.name)
        if head == "temperature":
            name = run.name + CORRECTED
            if make and self._find_run(log, name) is None:
                labels = None if self._study.data else self._data.whole_labels.data
                # The published method: the rate that the arm was trained with, or none.
                rate = None if labels else run.settings["train"]["flip_rate"]
                config = correct.CorrectConfig(
                    head=run.run_id, name=name, labels=labels, flip_rate=rate
                )
                correct.correct(context, config)
            if (corrected := self._find_run(log, name)) is None:
                return False
            run = corrected
        if make:
            evaluate.evaluation_for(context, log, run, rows, last=head == "last")
        with reading(context) as db:
            stored = evaluations.every(db, log.log_id)
        return results.newest(stored, run, rows.sha256, last=head == "last") is not None

    def _shared(self, name: str, make: Callable[[], T]) -> T:
        """What many cells depend on is tried once, and its failure is theirs."""
        with self._turns.alone_on(name):
            if name in self._failures:
                raise DecisionToolError(self._failures[name])
            try:
                return make()
            except Exception as error:
                # Only its words: its traceback would keep a model on the GPU.
                self._failures[name] = explained(error)
                raise

    def _find_log(self, name: str) -> logs.Log | None:
        with reading(self._context) as db:
            return logs.named(db, name)

    def _find_run(self, log: logs.Log | None, name: str | None) -> Run | None:
        with reading(self._context) as db:
            own = runs.every(db, log.log_id) if log else []
        return next((run for run in own if run.name == name), None)


def explained(error: Exception) -> str:
    if isinstance(error, DecisionToolError):
        return error.summary
    return f"{type(error).__name__}: {first_line(error)}."


def _tables(profile: profiles.Profile) -> dict[str, Any]:
    """Without defaults, so that a key which a later version adds renames nothing."""
    unused = {"description", "extends", "labels"}
    return profile.recipe.model_dump(exclude=unused, exclude_defaults=True)


def _named(title: str, *makings: object) -> str:
    digest = provenance.sha256_of_rows([(title, json.dumps(makings, sort_keys=True))])
    return f"{free_name(title, ())[:70]}-{digest[:8]}"
