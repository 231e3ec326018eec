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
from decisiontool.context import Context, begin_read, begin_write, make_unique_name
from decisiontool.errors import DecisionToolError, shorten_error
from decisiontool.evaluation import evaluate
from decisiontool.evaluation.labelled import results
from decisiontool.experiments import simulation
from decisiontool.experiments.study_data import StudyData
from decisiontool.experiments.study_spec import (
    START,
    HeadVariant,
    StudyOverrides,
    StudySpec,
    SweepCell,
)
from decisiontool.experiments.thread_scheduler import ThreadScheduler
from decisiontool.labels.labelled_data import DatasetSpec
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import TEMPERATURE_SUFFIX, HeadRef
from decisiontool.training import recalibration, train
from decisiontool_store import logs
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.runs import Run

T = TypeVar("T")


@dataclass(frozen=True)
class CellOutputs:
    """Where a cell's results are, as far as it has got."""

    log: logs.Log | None = None
    run: Run | None = None
    finished: bool = False


class CellRunner:
    def __init__(
        self, context: Context, study: StudySpec, data: StudyData, turns: ThreadScheduler
    ) -> None:
        self._context, self._study, self._data, self._turns = context, study, data, turns
        self._failures: dict[str, str] = {}

    def load_profile(self, cell: SweepCell, changes: StudyOverrides) -> profiles.Profile:
        own = {key: value for key, value in changes.items() if not key.startswith("labels.")}
        if cell.arm.learner != START:
            registry.require("learner", cell.arm.learner)
            own |= {"train.learner": cell.arm.learner, "train.seed": cell.seed}
        return profiles.load(cell.arm.profile, self._context.path, own)

    def run(
        self,
        cell: SweepCell,
        changes: StudyOverrides,
        needs: list[tuple[HeadVariant, str]],
        *,
        make: bool,
    ) -> CellOutputs:
        """Make whatever the cell still lacks; without `make`, only find what it has."""
        start = self._start(cell, changes, make) if self._study.labels else None
        if self._study.labels and start is None:
            return CellOutputs()
        log = self._log(cell, changes, start, make)
        if log is None:
            return CellOutputs()
        run = self._run(cell, changes, log, start, make)
        if run is None:
            return CellOutputs(log)
        with self._turns.lock_key(run.run_id):
            done = all(
                self._evaluated(log, run, head, self._data.load_split(split, cell.arm.draw), make)
                for head, split in needs
            )
        return CellOutputs(log, run, done)

    def _start(self, cell: SweepCell, changes: StudyOverrides, make: bool) -> Run | None:
        """The general head: the logger's one, or else one for each seed."""
        seed = 0 if self._study.data else cell.seed
        own = {k: v for k, v in changes.items() if k.startswith(("head.", "labels."))}
        if "train.micro_batch_size" in changes:  # What memory allows is the same for both.
            own.setdefault("labels.micro_batch_size", changes["train.micro_batch_size"])
        profile = profiles.load(cell.arm.profile, self._context.path, own | {"labels.seed": seed})
        title = f"{self._data.label_dataset.name}-{profile.name}-s{seed}"
        name = _named(title, _tables(profile.with_label_settings()), self._study.labels_n)
        config = self._on_labels(
            train.TrainConfig(
                name=name, profile=cell.arm.profile, seed=seed, n=self._study.labels_n, settings=own
            )
        )
        if make and self._find_log(self._home()) is None:
            # Marked as simulated, so that a user's later import makes a log of its own.
            with begin_write(self._context) as db:
                settings = {"labels": self._data.label_dataset.name}
                logs.create(db, self._home(), simulated=True, settings=settings)
        find = partial(self._trained, self._home(), config, make)
        return self._shared(name, find) if make else find()

    def _home(self) -> str:
        return _named(
            self._data.label_dataset.name, [split.sha256 for split in self._data.training_splits]
        )

    def _on_labels(self, config: train.TrainConfig) -> train.TrainConfig:
        source = self._data.label_source
        labels = DatasetSpec(source.data, options=source.options)
        return replace(config, labels=labels, exclude=self._data.excluded)

    def _log(
        self, cell: SweepCell, changes: StudyOverrides, start: Run | None, make: bool
    ) -> logs.Log | None:
        study, arm = self._study, cell.arm
        if not study.data:
            return self._find_log(self._home())
        logger = start.run_id if start else self.load_profile(cell, changes).config.head
        title = self._data.name + f"-flip{arm.flip:g}" * bool(arm.flip)
        rows = [split.sha256 for split in self._data.load_log_splits(arm.draw).values()]
        name = _named(title, rows, study.epsilon, arm.flip, arm.draw, logger)
        config = simulation.SimulateConfig(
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
        make_log = partial(simulation.simulate, self._context.make_child(name), data, config)
        if make:
            self._shared(name, lambda: self._find_log(name) or make_log())
        return self._find_log(name)

    def _run(
        self, cell: SweepCell, changes: StudyOverrides, log: logs.Log, start: Run | None, make: bool
    ) -> Run | None:
        arm, profile = cell.arm, self.load_profile(cell, changes)
        if arm.learner == START and make:
            return start or heads.ensure_run(self._context, log, HeadRef(profile))
        if arm.learner == START:
            with begin_read(self._context) as db:
                return start or run_lookup.find_stored_run(db, log, HeadRef(profile))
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
        with self._turns.lock_key((log.name, name)):
            return self._trained(log.name, config, make)

    def _trained(self, log_name: str, config: train.TrainConfig, make: bool) -> Run | None:
        if make:
            return train.ensure_trained(self._context.make_child(log_name), config)
        return self._find_run(self._find_log(log_name), config.name)

    def _evaluated(
        self, log: logs.Log, run: Run, head: HeadVariant, rows: LabelledSplit, make: bool
    ) -> bool:
        context = self._context.make_child(log.name)
        if head == "temperature":
            name = run.name + TEMPERATURE_SUFFIX
            if make:
                labels = None if self._study.data else self._data.label_source.data
                # The published method: the rate that the arm was trained with, or none.
                rate = None if labels else run.info.train["flip_rate"]
                config = recalibration.CorrectConfig(
                    head=run.run_id, name=name, labels=labels, flip_rate=rate, reuse=True
                )
                recalibration.correct(context, config)
            if (corrected := self._find_run(log, name)) is None:
                return False
            run = corrected
        if make:
            evaluate.get_or_evaluate(context, log, run, rows, last=head == "last")
            return True
        with begin_read(context) as db:
            stored = evaluations.list_all(db, log.log_id)
        return results.find_newest(stored, run, rows.sha256, last=head == "last") is not None

    def _shared(self, name: str, make: Callable[[], T]) -> T:
        """What many cells depend on is tried once, and its failure is theirs."""
        with self._turns.lock_key(name):
            if name in self._failures:
                raise DecisionToolError(self._failures[name])
            try:
                return make()
            except Exception as error:
                # Only its words: its traceback would keep a model on the GPU.
                self._failures[name] = describe_error(error)
                raise

    def _find_log(self, name: str) -> logs.Log | None:
        with begin_read(self._context) as db:
            return logs.find_by_name(db, name)

    def _find_run(self, log: logs.Log | None, name: str | None) -> Run | None:
        with begin_read(self._context) as db:
            return run_lookup.find_run_by_name(db, log, name)


def describe_error(error: Exception) -> str:
    if isinstance(error, DecisionToolError):
        return error.summary
    return f"{type(error).__name__}: {shorten_error(error)}."


def _tables(profile: profiles.Profile) -> dict[str, Any]:
    """Without defaults, so that a key which a later version adds renames nothing."""
    unused = {"description", "extends", "labels"}
    return profile.config.model_dump(exclude=unused, exclude_defaults=True)


def _named(title: str, *makings: object) -> str:
    digest = provenance.hash_rows([(title, json.dumps(makings, sort_keys=True))])
    return f"{make_unique_name(title, ())[:70]}-{digest[:8]}"
