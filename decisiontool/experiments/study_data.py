"""A study's data sets: posed once, and checked before anything is trained on them."""

from dataclasses import replace
from functools import cached_property

from decisiontool.context import Context
from decisiontool.data.datasets import sampling
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.experiments import simulation
from decisiontool.experiments.study_spec import LABELS_PREFIX, START, StudySpec
from decisiontool.experiments.table_plan import TablePlan
from decisiontool.labels import labelled_data, leakage_checks
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs.option_catalog import make_gold_labels
from decisiontool.schema.records import Content
from decisiontool.schema.stored_states import inline_fields, unpack_inline
from decisiontool_store.gold import LOGGED_SPLIT, GoldLabel


class StudyData:
    def __init__(self, context: Context, study: StudySpec) -> None:
        self._context, self._study = context, study
        needs = TablePlan(study).required_evaluations()
        self._used = list(dict.fromkeys((s, arm.draw) for arm in needs for _, s in needs[arm]))
        sizes = [arm.n for arm in needs if arm.learner != START]
        most = max(filter(None, sizes), default=None)
        self.log_size = study.interactions or (None if None in sizes else most)
        taught = (
            self.load_log_splits(0)[LOGGED_SPLIT]
            if study.data
            else self.label_splits[LABELS_PREFIX + "train"]
        )
        if most and most > (size := len(sampling.group_by_record(taught.rows))):
            raise InputError(f"The study has n = {most:,}, but its data has {size:,} records.")

    @property
    def name(self) -> str:
        return labelled_data.load_dataset(self._context, self._study.data or "").name

    def load_log_splits(self, draw: int) -> dict[str, LabelledSplit]:
        """The splits of a log. Those made of training rows vary with its draw."""

        def pose() -> dict[str, LabelledSplit]:
            data = labelled_data.load_dataset(self._context, self._study.data or "")
            count = sampling.resolve_option_count(self._study.options, data)
            posed = simulation.build_simulation_splits(
                self._context, data, count, self.log_size, draw
            )
            return {name: LabelledSplit(name, rows) for name, rows in posed.items() if rows}

        return self._context.memoise(("log rows", draw), pose) if self._study.data else {}

    @cached_property
    def label_source(self) -> labelled_data.LabelSource:
        study = self._study
        options = None if study.data else study.options
        return labelled_data.LabelSource(
            labelled_data.resolve_dataset_name(study.labels or ""), options=options
        )

    @cached_property
    def excluded(self) -> list[Content]:
        """What the general head must not learn, since the logs' heads are judged on it."""
        if not (self._study.drop_duplicates and (held_out := self._held_out())):
            return []
        states = {row.state for rows in held_out.values() for row in rows}
        judged = {labelled_data.hash_state(unpack_inline(state)) for state in states}
        splits = labelled_data.load_splits(self._context, self.label_source).splits
        taught = (
            inline_fields(e.state, e.structured)
            for split in labelled_data.TRAINING_SPLITS
            for e in splits[split]
        )
        return [state for state in taught if labelled_data.hash_state(state) in judged]

    @cached_property
    def label_dataset(self) -> labelled_data.SplitDataset:
        excluded = sorted(set(map(labelled_data.hash_state, self.excluded)))
        return labelled_data.load_splits(
            self._context, replace(self.label_source, excluded=excluded)
        )

    @cached_property
    def label_splits(self) -> dict[str, LabelledSplit]:
        if not self._study.labels:
            return {}
        posed = self.label_dataset
        return {
            LABELS_PREFIX + split: LabelledSplit(
                f"{posed.name}:{split}", make_gold_labels(examples)
            )
            for split, examples in posed.splits.items()
        }

    @property
    def training_splits(self) -> list[LabelledSplit]:
        return [self.label_splits[LABELS_PREFIX + split] for split in labelled_data.TRAINING_SPLITS]

    def load_split(self, split: str, draw: int) -> LabelledSplit:
        """What a head is evaluated on, by the study's name for it."""

        def find() -> LabelledSplit:
            known = (
                self.label_splits if split.startswith(LABELS_PREFIX) else self.load_log_splits(draw)
            )
            if split not in known:
                advice = f"A split of `labels` is named {LABELS_PREFIX}NAME."
                raise build_unknown_error("split", split, known, advice)
            return known[split].sample(self._study.sample)

        return self._context.memoise(("rows", split, draw), find)

    def hash_splits(self) -> dict[str, dict[str, str]]:
        """By draw, that of each split which the tables use."""
        found: dict[str, dict[str, str]] = {}
        for split, draw in self._used:
            found.setdefault(str(draw), {})[split] = self.load_split(split, draw).sha256
        return found

    def _held_out(self) -> dict[str, list[GoldLabel]]:
        return {
            split + f" (draw {draw})" * bool(draw): self.load_split(split, draw).rows
            for split, draw in self._used
            if split != LOGGED_SPLIT and not split.startswith(LABELS_PREFIX)
        }

    def check(self) -> list[leakage_checks.DataCheckResult]:
        """Each data set by itself, and then the general head's against the logs' held-out rows."""
        study = self._study
        named = [(study.data, study.options), (study.labels, self.label_source.options)]
        checked = [
            leakage_checks.check_data(
                self._context,
                data,
                options=options,
                drop_duplicates=study.drop_duplicates,
                margin=study.leak_margin,
            )
            for data, options in named
            if data
        ]
        if study.labels and (held_out := self._held_out()):
            name = f"{self.name} beside {self.label_dataset.name}"
            taught = [row for split in self.training_splits for row in split.rows]
            checked.append(leakage_checks.check_start_overlap(name, taught, held_out))
        return checked
