"""Loads a study's data sets once, and checks them for leaks before anything is trained."""

from dataclasses import replace
from functools import cached_property

from decisiontool.context import Context
from decisiontool.data.datasets import sampling
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.experiments.simulation import build_simulation_splits
from decisiontool.experiments.study_spec import LABELS_PREFIX, START, StudySpec
from decisiontool.experiments.table_plan import TablePlan
from decisiontool.labels import labelled_data, leakage_checks
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs.option_catalog import make_gold_labels
from decisiontool_runtime.schema.records import Content
from decisiontool_runtime.schema.stored_states import inline_fields, unpack_inline
from decisiontool_store.gold import LOGGED_SPLIT, GoldLabel


class StudyData:
    """A study's data sets: `data`, which is logged, and `labels`, which is trained on directly."""

    def __init__(self, context: Context, study: StudySpec) -> None:
        self._context, self.study = context, study
        self.evaluations = TablePlan(study).list_required_evaluations()
        used = ((split, arm.draw) for arm, pairs in self.evaluations.items() for _, split in pairs)
        self._used_splits = list(dict.fromkeys(used))
        sizes = [arm.n for arm in self.evaluations if arm.learner != START]
        max_n = max(filter(None, sizes), default=None)
        self.log_size = study.interactions or (None if None in sizes else max_n)
        """The number of interactions to simulate, or None for the whole data set."""
        train = (
            self.load_log_splits(0)[LOGGED_SPLIT]
            if study.data
            else self.label_splits[LABELS_PREFIX + "train"]
        )
        if max_n and max_n > (size := len(sampling.group_by_record(train.rows))):
            raise InputError(f"The study has n = {max_n:,}, but its data has {size:,} records.")

    @property
    def name(self) -> str:
        return labelled_data.load_dataset(self._context, self.study.data or "").name

    def load_log_splits(self, draw: int) -> dict[str, LabelledSplit]:
        """Return a log's splits. Those taken from the training rows depend on `draw`."""

        def build() -> dict[str, LabelledSplit]:
            data = labelled_data.load_dataset(self._context, self.study.data or "")
            count = sampling.resolve_option_count(self.study.options, data)
            splits = build_simulation_splits(self._context, data, count, self.log_size, draw)
            return {name: LabelledSplit(name, rows) for name, rows in splits.items() if rows}

        return self._context.memoise(("log rows", draw), build) if self.study.data else {}

    @cached_property
    def label_source(self) -> labelled_data.LabelSource:
        name = labelled_data.resolve_dataset_name(self.study.labels or "")
        return labelled_data.LabelSource(
            name, options=None if self.study.data else self.study.options
        )

    @cached_property
    def excluded(self) -> list[Content]:
        """The states of `labels` that a log also holds out, which the general head must not see."""
        if not (self.study.drop_duplicates and (held_out := self._load_held_out())):
            return []
        states = {row.state for rows in held_out.values() for row in rows}
        hashes = {labelled_data.hash_state(unpack_inline(state)) for state in states}
        splits = labelled_data.load_splits(self._context, self.label_source).splits
        candidates = (
            inline_fields(e.state, e.structured)
            for split in labelled_data.TRAINING_SPLITS
            for e in splits[split]
        )
        return [state for state in candidates if labelled_data.hash_state(state) in hashes]

    @cached_property
    def label_dataset(self) -> labelled_data.SplitDataset:
        excluded = sorted(set(map(labelled_data.hash_state, self.excluded)))
        source = replace(self.label_source, excluded=excluded)
        return labelled_data.load_splits(self._context, source)

    @cached_property
    def label_splits(self) -> dict[str, LabelledSplit]:
        if not self.study.labels:
            return {}
        data = self.label_dataset
        return {
            LABELS_PREFIX + split: LabelledSplit(f"{data.name}:{split}", make_gold_labels(rows))
            for split, rows in data.splits.items()
        }

    @property
    def training_splits(self) -> list[LabelledSplit]:
        return [self.label_splits[LABELS_PREFIX + split] for split in labelled_data.TRAINING_SPLITS]

    def load_split(self, split: str, draw: int) -> LabelledSplit:
        """Return the rows to evaluate on, for a split as the study's tables name it."""

        def find() -> LabelledSplit:
            is_labels = split.startswith(LABELS_PREFIX)
            known = self.label_splits if is_labels else self.load_log_splits(draw)
            if split not in known:
                advice = f"A split of `labels` is named {LABELS_PREFIX}NAME."
                raise build_unknown_error("split", split, known, advice)
            return known[split].sample(self.study.sample)

        return self._context.memoise(("rows", split, draw), find)

    def hash_splits(self) -> dict[str, dict[str, str]]:
        """Return the hash of each split that the tables use, by draw and then by split."""
        hashes: dict[str, dict[str, str]] = {}
        for split, draw in self._used_splits:
            hashes.setdefault(str(draw), {})[split] = self.load_split(split, draw).sha256
        return hashes

    def _load_held_out(self) -> dict[str, list[GoldLabel]]:
        return {
            f"{split} (draw {draw})" if draw else split: self.load_split(split, draw).rows
            for split, draw in self._used_splits
            if split != LOGGED_SPLIT and not split.startswith(LABELS_PREFIX)
        }

    def check(self) -> list[leakage_checks.DataCheckResult]:
        """Check each data set for leaks, then check `labels` against the logs' held-out rows."""
        study = self.study
        datasets = [(study.data, study.options), (study.labels, self.label_source.options)]
        gates = [
            leakage_checks.check_data(
                self._context,
                data,
                options=options,
                drop_duplicates=study.drop_duplicates,
                margin=study.leak_margin,
            )
            for data, options in datasets
            if data
        ]
        if study.labels and (held_out := self._load_held_out()):
            name = f"{self.name} beside {self.label_dataset.name}"
            trained_on = [row for split in self.training_splits for row in split.rows]
            gates.append(leakage_checks.check_start_overlap(name, trained_on, held_out))
        return gates
