"""Finding the labelled rows that a head is judged on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from decisiontool.context import Context, begin_read, note
from decisiontool.data import option_lists, sources
from decisiontool.data.columns import choose_spellings
from decisiontool.data.datasets import sampling
from decisiontool.data.datasets.locations import (
    CALIBRATION,
    SINGLE_SPLIT,
    VALIDATION,
    normalise_split,
)
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.labels import labelled_data
from decisiontool.labels.labelled_data import DatasetSpec, LabelSource
from decisiontool.logs.option_catalog import OptionCatalog, hash_gold_labels, make_gold_labels
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool_store import gold, logs
from decisiontool_store.gold import GoldLabel
from decisiontool_store.names import normalise_name
from decisiontool_store.tracking.runs import Run

TEST = "test"


@dataclass(frozen=True)
class LabelledSplit:
    name: str
    """What evaluations call these rows."""
    rows: list[GoldLabel]
    excluded: Mapping[str, int] = field(default_factory=dict)
    """By reason, the split's records that its source or its mixture left out."""
    notes: Sequence[str] = ()
    share: float = 1.0
    """Of the split's records, in a sample."""

    @cached_property
    def sha256(self) -> str:
        return hash_gold_labels(self.rows)

    def sample(self, size: int | None) -> "LabelledSplit":
        some = sampling.sample_records(self.rows, size)
        if len(some) == len(self.rows):
            return self
        share = (size or 1) / len(sampling.group_by_record(self.rows))
        return replace(self, name=f"{self.name}[{size}]", rows=some, share=share)


def resolve_split(
    context: Context, log: logs.Log | None, run: Run | None, data: DatasetSpec
) -> LabelledSplit:
    """Load and sample a split of `data.source`, or else one of the log's or the run's own."""
    if data.source is None:
        assert log is not None
        return load_default_split(context, log, run, data.split).sample(data.sample)
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id if log else None)
    dataset = labelled_data.load_dataset(context, data.source, data.columns, data.encoding)
    return load_dataset_split(context, dataset, data.split, data.options, catalogue).sample(
        data.sample
    )


def load_default_split(
    context: Context, log: logs.Log, run: Run | None, split: str | None
) -> LabelledSplit:
    """One of the log's splits, or else of the data set that the run was trained on."""
    trained_on, split = LabelSource.from_run(run), split and normalise_split(split)
    with begin_read(context) as db:
        known = gold.count_by_split(db, log.log_id)
        if (split or TEST) in known:
            name = split or TEST
            excluded, notes = log.settings.get("excluded", {}), log.settings.get("notes", ())
            return LabelledSplit(
                name, gold.read(db, log.log_id, name), excluded.get(name, {}), notes
            )
    if trained_on is None:
        if not known:
            raise InputError(
                f"The log {log.name} has no labelled split. Name labels of your own with --data "
                "FILE. Plain `decisiontool eval` estimates from the outcomes instead."
            )
        raise build_unknown_error("split", split or TEST, known, "Name one with --split.")
    return load_source_split(context, log, trained_on, split)


def load_source_split(
    context: Context, log: logs.Log, source: LabelSource, split: str | None
) -> LabelledSplit:
    """A split of the data set that a run was trained on: by default test, or else validation."""
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id)
    posed = labelled_data.reload_splits(context, source)
    split = normalise_split(split or (TEST if TEST in posed.splits else VALIDATION))
    if split not in posed.splits:
        raise build_unknown_error("split", split, posed.splits, "Name one with --split.")
    rows, data = make_gold_labels(catalogue.remap_examples(posed.splits[split])), posed.data
    return LabelledSplit(f"{posed.name}:{split}", rows, data.excluded.get(split, {}), data.notes)


def choose_calibration_split(data: sources.Dataset, what: str) -> str:
    usual = (
        name for name in (CALIBRATION, VALIDATION, SINGLE_SPLIT, "train") if name in data.splits
    )
    if (split := next(usual, None)) is None:
        raise InputError(f"{data.name} has only a test split, which must not set {what}.")
    return split


def load_dataset_split(
    context: Context,
    dataset: sources.Dataset,
    split: str | None,
    options: int | str | None,
    catalogue: OptionCatalog,
) -> LabelledSplit:
    """One split of a data set, with options for each row."""
    if split is None:
        usual = (name for name in (TEST, VALIDATION) if name in dataset.splits)
        split = next(usual, next(iter(dataset.splits)))
    if (split := normalise_split(split)) not in dataset.splits:
        raise build_unknown_error("split", split, dataset.splits, "Name one with --split.")
    if isinstance(options, str) and "," in options:
        offered, count = _listed_options(options, dataset), None
    else:
        count = sampling.resolve_option_count(options, dataset)
        offered = _with_log_options(context, dataset, split, catalogue)
    chosen = choose_spellings([*offered, *dataset.labels]) | catalogue.get_ids_by_name()
    names = sorted({chosen[normalise_name(name)] for name in offered})
    examples = sources.respell_labels(dataset.splits[split], chosen)
    if len(names) < 2 and not all(example.options for example in examples):
        raise InputError(f"{dataset.name} has only one label. List the options: --options a,b,c.")
    name = dataset.name if split == SINGLE_SPLIT else f"{dataset.name}:{split}"
    rows = make_gold_labels(
        sampling.assign_options(examples, names, count, sampling.derive_split_seed(split))
    )
    if any(row.suggestion for row in rows):
        name += "+suggestions"
    return LabelledSplit(name, rows, dataset.excluded.get(split, {}), dataset.notes)


def _listed_options(options: str, dataset: sources.Dataset) -> Sequence[str]:
    names = list(option_lists.read_options(options))
    if missing := [
        label for label in dataset.labels if normalise_name(label) not in map(normalise_name, names)
    ]:
        raise InputError(
            f"--options lacks labels that {dataset.name} has: {join_names(missing, 10)}."
        )
    return names


def _with_log_options(
    context: Context, dataset: sources.Dataset, split: str, catalogue: OptionCatalog
) -> Sequence[str]:
    """A file that happens to hold three of forty queues must still be asked about all forty."""
    of_log, ids = catalogue.list_active_names(DEFAULT_QUESTION), catalogue.get_ids_by_name()
    own, known = (
        {ids.get(normalise_name(x), normalise_name(x)) for x in names}
        for names in (dataset.labels, of_log)
    )
    posed = all(example.options for example in dataset.splits[split])
    if posed or split != SINGLE_SPLIT or 2 * len(own & known) < len(own):
        return dataset.labels
    if known - own:
        note(context, f"Offering the log's {len(known):,} options, not only the file's labels.")
    return [*dataset.labels, *of_log]
