"""Finding the labelled rows that a head is judged on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from decisiontool.data import option_lists, posing, sources
from decisiontool.data.columns import spellings
from decisiontool.data.places import CALIBRATION, VALIDATION, WHOLE_FILE, split_named
from decisiontool.errors import InputError, listed, unknown
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.workflows import labels
from decisiontool.workflows.catalogue import Catalogue, gold_rows, sha256_of_gold
from decisiontool.workflows.context import Context, note, reading
from decisiontool.workflows.labels import DatasetSpec, Labels
from decisiontool_store import gold, logs
from decisiontool_store.gold import Gold
from decisiontool_store.names import fold
from decisiontool_store.runs import Run

TEST = "test"


@dataclass(frozen=True)
class Labelled:
    name: str
    """What evaluations call these rows."""
    rows: list[Gold]
    excluded: Mapping[str, int] = field(default_factory=dict)
    """By reason, the split's records that its source or its mixture left out."""
    notes: Sequence[str] = ()
    share: float = 1.0
    """Of the split's records, in a sample."""

    @cached_property
    def sha256(self) -> str:
        return sha256_of_gold(self.rows)

    def sample(self, size: int | None) -> "Labelled":
        some = posing.sample(self.rows, size)
        if len(some) == len(self.rows):
            return self
        share = (size or 1) / len(posing.records_of(self.rows))
        return replace(self, name=f"{self.name}[{size}]", rows=some, share=share)


def named(context: Context, log: logs.Log | None, run: Run | None, data: DatasetSpec) -> Labelled:
    """Load and sample a split of `data.source`, or else one of the log's or the run's own."""
    if data.source is None:
        assert log is not None
        return own(context, log, run, data.split).sample(data.sample)
    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id if log else None)
    dataset = labels.dataset(context, data.source, data.columns, data.encoding)
    return of_dataset(context, dataset, data.split, data.options, catalogue).sample(data.sample)


def own(context: Context, log: logs.Log, run: Run | None, split: str | None) -> Labelled:
    """One of the log's splits, or else of the data set that the run was trained on."""
    trained_on, split = Labels.of(run), split and split_named(split)
    with reading(context) as db:
        known = gold.splits(db, log.log_id)
        if (split or TEST) in known:
            name = split or TEST
            excluded, notes = log.settings.get("excluded", {}), log.settings.get("notes", ())
            return Labelled(name, gold.read(db, log.log_id, name), excluded.get(name, {}), notes)
    if trained_on is None:
        if not known:
            raise InputError(
                f"The log {log.name} has no labelled split. Name labels of your own with --data "
                "FILE. Plain `decisiontool eval` estimates from the outcomes instead."
            )
        raise unknown("split", split or TEST, known, "Name one with --split.")
    return of_labels(context, log, trained_on, split)


def of_labels(context: Context, log: logs.Log, source: Labels, split: str | None) -> Labelled:
    """A split of the data set that a run was trained on: by default test, or else validation."""
    with reading(context) as db:
        catalogue = Catalogue.of(db, log.log_id)
    posed = labels.again(context, source)
    split = split_named(split or (TEST if TEST in posed.splits else VALIDATION))
    if split not in posed.splits:
        raise unknown("split", split, posed.splits, "Name one with --split.")
    rows, data = gold_rows(catalogue.respelled(posed.splits[split])), posed.data
    return Labelled(f"{posed.name}:{split}", rows, data.excluded.get(split, {}), data.notes)


def for_tuning(data: sources.Dataset, what: str) -> str:
    usual = (name for name in (CALIBRATION, VALIDATION, WHOLE_FILE, "train") if name in data.splits)
    if (split := next(usual, None)) is None:
        raise InputError(f"{data.name} has only a test split, which must not set {what}.")
    return split


def of_dataset(
    context: Context,
    dataset: sources.Dataset,
    split: str | None,
    options: int | str | None,
    catalogue: Catalogue,
) -> Labelled:
    """One split of a data set, with options for each row."""
    if split is None:
        usual = (name for name in (TEST, VALIDATION) if name in dataset.splits)
        split = next(usual, next(iter(dataset.splits)))
    if (split := split_named(split)) not in dataset.splits:
        raise unknown("split", split, dataset.splits, "Name one with --split.")
    if isinstance(options, str) and "," in options:
        offered, count = _listed_options(options, dataset), None
    else:
        count = posing.option_count(options, dataset)
        offered = _with_log_options(context, dataset, split, catalogue)
    chosen = spellings([*offered, *dataset.labels]) | catalogue.spellings()
    names = sorted({chosen[fold(name)] for name in offered})
    examples = sources.respelled(dataset.splits[split], chosen)
    if len(names) < 2 and not all(example.options for example in examples):
        raise InputError(f"{dataset.name} has only one label. List the options: --options a,b,c.")
    name = dataset.name if split == WHOLE_FILE else f"{dataset.name}:{split}"
    rows = gold_rows(posing.offer(examples, names, count, posing.split_seed(split)))
    if any(row.suggestion for row in rows):
        name += "+suggestions"
    return Labelled(name, rows, dataset.excluded.get(split, {}), dataset.notes)


def _listed_options(options: str, dataset: sources.Dataset) -> Sequence[str]:
    names = list(option_lists.read(options))
    if missing := [label for label in dataset.labels if fold(label) not in map(fold, names)]:
        raise InputError(f"--options lacks labels that {dataset.name} has: {listed(missing, 10)}.")
    return names


def _with_log_options(
    context: Context, dataset: sources.Dataset, split: str, catalogue: Catalogue
) -> Sequence[str]:
    """A file that happens to hold three of forty queues must still be asked about all forty."""
    of_log, ids = catalogue.names(DEFAULT_QUESTION), catalogue.spellings()
    own, known = ({ids.get(fold(x), fold(x)) for x in names} for names in (dataset.labels, of_log))
    posed = all(example.options for example in dataset.splits[split])
    if posed or split != WHOLE_FILE or 2 * len(own & known) < len(own):
        return dataset.labels
    if known - own:
        note(context, f"Offering the log's {len(known):,} options, not only the file's labels.")
    return [*dataset.labels, *of_log]
