"""`data check`: the gates that labelled data must pass before a figure from it means anything."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from decisiontool.context import Context, begin_read, find_log
from decisiontool.data.datasets import sampling
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.datasets.near_duplicates import fingerprint
from decisiontool.errors import InputError
from decisiontool.events import Progress
from decisiontool.labels import labelled_data
from decisiontool.logs.option_catalog import OptionCatalog, make_gold_labels
from decisiontool.schema.records import Content, Field, as_text
from decisiontool.schema.stored_states import unpack_inline
from decisiontool.stats import leak_probe
from decisiontool_store import gold
from decisiontool_store.gold import GoldLabel

DEFAULT_LEAK_MARGIN = 0.1

_TRAINING_SPLITS = ("train", SINGLE_SPLIT, gold.LOGGED_SPLIT)
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class DuplicateCheck:
    split: str
    records: int
    shared: int
    """Its distinct texts that training has too."""
    examples: list[str]
    passed: bool


@dataclass(frozen=True)
class LeakCheck:
    split: str
    kind: str
    n: int
    accuracy: float | None
    """None, like `null` and `passed`, where there are too few questions to probe."""
    null: float | None
    passed: bool | None


@dataclass(frozen=True)
class DataCheckResult:
    data: str
    passed: bool
    repeats: int
    """Within training. They waste steps, and fail no gate."""
    dropped: int
    """Repeats and overlaps that were dropped before the check."""
    margin: float
    duplicates: list[DuplicateCheck]
    leaks: list[LeakCheck]


def check_data(
    context: Context,
    /,
    dataset: str | Path | None = None,
    *,
    options: int | str | None = None,
    drop_duplicates: bool = False,
    margin: float | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> DataCheckResult:
    """Check a data set for leakage, or by default the log's labelled rows."""
    margin = DEFAULT_LEAK_MARGIN if margin is None else margin
    if not 0 <= margin <= 1:
        raise InputError(f"--margin is {margin}, but must be from 0 to 1.")
    if dataset is None:
        if options is not None or drop_duplicates or columns or encoding:
            raise InputError("Those flags describe a data set, and none is named.")
        return _check(context, *_of_log(context), margin)
    data = labelled_data.load_dataset(context, dataset, columns, encoding)
    count, names, splits, dropped = (
        sampling.resolve_option_count(options, data),
        data.labels,
        data.splits,
        0,
    )
    if drop_duplicates:
        parts = sampling.split_dataset(data, context.on_event, share=0)
        splits, dropped = {"train": parts.train} | parts.held_out, parts.repeats + parts.overlaps
    posed = {
        split: make_gold_labels(
            sampling.assign_options(examples, names, count, sampling.derive_split_seed(split))
        )
        for split, examples in splits.items()
    }
    sampled = bool(count) and not any(e.options for each in splits.values() for e in each)
    return replace(_check(context, data.name, posed, sampled, margin), dropped=dropped)


def check_start_overlap(
    name: str, taught: Sequence[GoldLabel], splits: Mapping[str, Sequence[GoldLabel]]
) -> DataCheckResult:
    """The duplicate gate between what a starting head learned and another data set's splits."""
    duplicates = _overlaps(set(_fingerprints(taught)), splits)
    return DataCheckResult(
        name, all(gate.passed for gate in duplicates), 0, 0, DEFAULT_LEAK_MARGIN, duplicates, []
    )


def _of_log(context: Context) -> tuple[str, dict[str, list[GoldLabel]], bool]:
    with begin_read(context) as db:
        log = find_log(db, context)
        splits = {
            name: gold.read(db, log.log_id, name) for name in gold.count_by_split(db, log.log_id)
        }
    if not splits:
        raise InputError(f"The log {log.name} has no labels. Name a data set to check.")
    return log.name, splits, log.settings.get("options", "all") != "all"


def _check(
    context: Context,
    name: str,
    splits: Mapping[str, Sequence[GoldLabel]],
    sampled: bool,
    margin: float,
) -> DataCheckResult:
    taught = _fingerprints([row for split in _TRAINING_SPLITS for row in splits.get(split, ())])
    duplicates = _overlaps(
        set(taught), {k: v for k, v in splits.items() if k not in _TRAINING_SPLITS}
    )
    leaks = []
    for done, (split, rows) in enumerate(splits.items(), 1):
        leaks += _probe(split, rows, sampled, margin)
        context.on_event(Progress("Probing", done, len(splits)))
    passed = all(gate.passed for gate in duplicates) and False not in (g.passed for g in leaks)
    return DataCheckResult(
        name, passed, len(taught) - len(set(taught)), 0, margin, duplicates, leaks
    )


def _texts(rows: Sequence[GoldLabel]) -> list[Content]:
    return [unpack_inline(state) for _, state in dict.fromkeys((r.id, r.state) for r in rows)]


def _fingerprints(rows: Sequence[GoldLabel]) -> list[str]:
    return list(map(fingerprint, _texts(rows)))


def _overlaps(
    taught: set[str], held_out: Mapping[str, Sequence[GoldLabel]]
) -> list[DuplicateCheck]:
    found = []
    for split, rows in held_out.items():
        texts = _texts(rows)
        distinct = {fingerprint(text): as_text(text) for text in texts}
        shared = [text for key, text in distinct.items() if key in taught]
        found.append(
            DuplicateCheck(split, len(texts), len(shared), shared[:_MAX_EXAMPLES], not shared)
        )
    return found


def _probe(split: str, rows: Sequence[GoldLabel], sampled: bool, margin: float) -> list[LeakCheck]:
    """By kind, so that a leak in one isn't diluted by the others."""
    by_kind: defaultdict[str, list[leak_probe.ProbeQuestion]] = defaultdict(list)
    catalogue = OptionCatalog()
    for row in rows:
        field = catalogue.build_field(row)
        by_kind[field.kind].append(
            leak_probe.ProbeQuestion(*_wording(field), field.keys.index(row.answer))
        )
    return [
        LeakCheck(split, kind, **vars(leak_probe.run_probe(questions, margin, sampled)))
        if len(questions) >= leak_probe.MIN_QUESTIONS
        else LeakCheck(split, kind, len(questions), None, None, None)
        for kind, questions in by_kind.items()
    ]


def _wording(field: Field) -> tuple[str, tuple[str, ...]]:
    options = (f"{option.name} {as_text(option.description)}".strip() for option in field.options)
    return as_text(field.instructions), tuple(options)
