"""Creates the log, run and evaluations that each cell of a study needs.

Every log and run is named by a hash of its inputs. Finished work is therefore found by name, and
studies that have a cell in common share its results.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from decisiontool import profiles, provenance, registry
from decisiontool.context import Context, make_unique_name
from decisiontool.errors import DecisionToolError, shorten_error
from decisiontool.evaluation import evaluate
from decisiontool.evaluation.labelled import results
from decisiontool.experiments import simulation
from decisiontool.experiments.study_data import StudyData
from decisiontool.experiments.study_spec import START, HeadVariant, StudyOverrides, SweepCell
from decisiontool.experiments.thread_scheduler import ThreadScheduler
from decisiontool.labels.labelled_data import DatasetSpec, hash_state
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import TEMPERATURE_SUFFIX, HeadRef
from decisiontool.training import recalibration, train
from decisiontool_store import logs
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.runs import Run

T = TypeVar("T")


class CellOutputs(NamedTuple):
    """The log and run that a cell has so far."""

    log: logs.Log | None = None
    run: Run | None = None
    finished: bool = False
    """Whether the run also has every evaluation that the study's tables need."""


class CellRunner:
    """Finds or creates each cell's outputs.

    Both jobs follow the same steps, so that they agree on every name. A step that is called with
    `create` makes whatever is missing. Otherwise it only looks, and may return None.
    """

    def __init__(self, context: Context, data: StudyData) -> None:
        self._context, self._study, self._data = context, data.study, data
        self._overrides = data.study.cells()
        self._errors: dict[str, str] = {}
        self.scheduler = ThreadScheduler()

    def load_profile(self, cell: SweepCell) -> profiles.Profile:
        """Return the cell's profile, with the study's settings, learner and seed applied."""
        settings = self._get_train_settings(cell)
        if cell.arm.learner != START:
            registry.require("learner", cell.arm.learner)
            settings |= {"train.learner": cell.arm.learner, "train.seed": cell.seed}
        return profiles.load(cell.arm.profile, self._context.path, settings)

    def resolve(self, cell: SweepCell, *, create: bool) -> CellOutputs:
        """Return the cell's outputs. With `create`, first make those that are missing."""
        start = None
        if self._study.labels and not (start := self._resolve_general_head(cell, create)):
            return CellOutputs()
        log = self._resolve_log(cell, start, create)
        run = self._resolve_run(cell, log, start, create) if log else None
        if log is None or run is None:
            return CellOutputs(log)
        with self.scheduler.lock_key(run.run_id):
            finished = all(
                self._resolve_evaluation(
                    log, run, head, self._data.load_split(split, cell.arm.draw), create
                )
                for head, split in self._data.evaluations[cell.arm]
            )
        return CellOutputs(log, run, finished)

    def _get_train_settings(self, cell: SweepCell) -> StudyOverrides:
        return {k: v for k, v in self._overrides[cell].items() if not k.startswith("labels.")}

    def _resolve_general_head(self, cell: SweepCell, create: bool) -> Run | None:
        """Return the head that is trained on the study's `labels`, from which the cell starts.

        A study with a log has one such head, its logger. Any other study has one for each seed.
        """
        seed, overrides = 0 if self._study.data else cell.seed, self._overrides[cell]
        settings = {k: v for k, v in overrides.items() if k.startswith(("head.", "labels."))}
        if "train.micro_batch_size" in overrides:  # The same memory limit applies to both.
            settings.setdefault("labels.micro_batch_size", overrides["train.micro_batch_size"])
        reference = cell.arm.profile
        dataset = self._data.label_dataset.name
        n = self._study.labels_n
        profile = profiles.load(reference, self._context.path, settings | {"labels.seed": seed})
        title = f"{dataset}-{profile.name}-s{seed}"
        name = _make_name(title, _dump_profile(profile.with_label_settings()), n)
        log_name = self._make_labels_log_name()
        if not create:
            return self._find_run(log_name, name)
        if self._find_log(log_name) is None:
            # The log is marked as simulated, so that a user's later import gets a log of its own.
            with self._context.begin_write() as db:
                logs.create(db, log_name, simulated=True, settings={"labels": dataset})
        config = train.TrainConfig(name=name, profile=reference, seed=seed, n=n, settings=settings)
        return self._attempt_once(name, lambda: self._train(log_name, self._with_labels(config)))

    def _make_labels_log_name(self) -> str:
        """Return the name of the empty log that holds the runs trained on the study's `labels`."""
        hashes = [split.sha256 for split in self._data.training_splits]
        return _make_name(self._data.label_dataset.name, hashes)

    def _with_labels(self, config: train.TrainConfig) -> train.TrainConfig:
        source = self._data.label_source
        labels = DatasetSpec(source.data, options=source.options)
        return replace(config, labels=labels, excluded=list(map(hash_state, self._data.excluded)))

    def _resolve_log(self, cell: SweepCell, start: Run | None, create: bool) -> logs.Log | None:
        study, arm = self._study, cell.arm
        if not study.data:
            return self._find_log(self._make_labels_log_name())
        logger = start.run_id if start else self.load_profile(cell).config.head
        title = f"{self._data.name}-flip{arm.flip:g}" if arm.flip else self._data.name
        hashes = [split.sha256 for split in self._data.load_log_splits(arm.draw).values()]
        name = _make_name(title, hashes, study.epsilon, arm.flip, arm.draw, logger)
        if (log := self._find_log(name)) or not create:
            return log
        config = simulation.SimulateConfig(
            n=self._data.log_size,
            epsilon=study.epsilon,
            flip=arm.flip,
            seed=arm.draw,
            head=start.run_id if start else None,
            profile=arm.profile,
            settings={k: v for k, v in self._overrides[cell].items() if k.startswith("head.")},
            switch=False,
        )
        context = self._context.make_child(name)
        data = DatasetSpec(study.data, options=study.options)
        # Another cell may create the log while this one waits for the lock.
        self._attempt_once(
            name, lambda: self._find_log(name) or simulation.simulate(context, data, config)
        )
        return self._find_log(name)

    def _resolve_run(
        self, cell: SweepCell, log: logs.Log, start: Run | None, create: bool
    ) -> Run | None:
        arm, profile = cell.arm, self.load_profile(cell)
        if arm.learner == START:
            if start or create:
                return start or heads.ensure_run(self._context, log, HeadRef(profile))
            with self._context.begin_read() as db:
                return run_lookup.find_stored_run(db, log, HeadRef(profile))
        n = arm.n or (log.settings["n"] if self._study.data else None)
        title = f"{arm.learner}-n{n}" if n else arm.learner
        parent = start.run_id if start else None
        name = _make_name(f"{title}-s{cell.seed}", _dump_profile(profile), parent)
        if not create:
            return self._find_run(log.name, name)
        config = train.TrainConfig(
            name=name,
            profile=arm.profile,
            from_head=parent,
            learner=arm.learner,
            seed=cell.seed,
            n=n,
            settings=self._get_train_settings(cell),
        )
        with self.scheduler.lock_key((log.name, name)):
            return self._train(log.name, config if self._study.data else self._with_labels(config))

    def _train(self, log_name: str, config: train.TrainConfig) -> Run:
        return train.ensure_trained(self._context.make_child(log_name), config)

    def _resolve_evaluation(
        self, log: logs.Log, run: Run, head: HeadVariant, rows: LabelledSplit, create: bool
    ) -> bool:
        """Return whether this variant of the run's head has an evaluation on `rows`."""
        context = self._context.make_child(log.name)
        if head == "temperature":
            name = run.name + TEMPERATURE_SUFFIX
            if create:
                labels = None if self._study.data else self._data.label_source.data
                # As in the published method, the flip rate is the one that training used.
                rate = None if labels else run.info.train["flip_rate"]
                config = recalibration.CorrectConfig(
                    head=run.run_id,
                    name=name,
                    labels=labels,
                    flip_rate=rate,
                    reuse=True,
                    as_published=True,
                )
                recalibration.correct(context, config)
            if (corrected := self._find_run(log.name, name)) is None:
                return False
            run = corrected
        if create:
            # Published figures cover whole splits, and the sweep's data gates check for overlap.
            whole = replace(rows, whole=True)
            evaluate.get_or_evaluate(context, log, run, whole, last=head == "last")
            return True
        with context.begin_read() as db:
            stored = evaluations.list_all(db, log.log_id)
        return results.find_newest(stored, run, rows.sha256, last=head == "last") is not None

    def _attempt_once(self, name: str, create: Callable[[], T]) -> T:
        """Create an input that many cells share. If that fails, the others fail without a retry."""
        with self.scheduler.lock_key(name):
            if name in self._errors:
                raise DecisionToolError(self._errors[name])
            try:
                return create()
            except Exception as error:
                # Only the message is kept, because the traceback would hold a model in GPU memory.
                self._errors[name] = describe_error(error)
                raise

    def _find_log(self, name: str) -> logs.Log | None:
        with self._context.begin_read() as db:
            return logs.find_by_name(db, name)

    def _find_run(self, log_name: str, name: str) -> Run | None:
        with self._context.begin_read() as db:
            return run_lookup.find_run_by_name(db, logs.find_by_name(db, log_name), name)


def describe_error(error: Exception) -> str:
    if isinstance(error, DecisionToolError):
        return error.summary
    return f"{type(error).__name__}: {shorten_error(error)}."


def _dump_profile(profile: profiles.Profile) -> dict[str, Any]:
    """Return the settings to hash, without defaults, so that a new key changes no run's name."""
    unused = {"description", "extends", "labels"}
    return profile.config.model_dump(exclude=unused, exclude_defaults=True)


def _make_name(title: str, *inputs: object) -> str:
    """Return a valid log or run name that ends in a hash of the title and the inputs."""
    digest = provenance.hash_rows([(title, json.dumps(inputs, sort_keys=True))])
    return f"{make_unique_name(title, ())[:70]}-{digest[:8]}"
