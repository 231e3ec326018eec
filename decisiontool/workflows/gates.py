"""`data check`: the gates that labelled data must pass before a figure from it means anything."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from decisiontool.data import posing, sources
from decisiontool.errors import InputError
from decisiontool.events import Progress
from decisiontool.schema.records import Field, as_text
from decisiontool.stats import leak
from decisiontool.workflows import labels
from decisiontool.workflows.catalogue import Catalogue, gold_rows
from decisiontool.workflows.context import Context, find_log, reading
from decisiontool_store import gold
from decisiontool_store.gold import Gold

MARGIN = 0.1

_TAUGHT = ("train", sources.WHOLE_FILE, gold.LOGGED)
_EXAMPLES = 3


@dataclass(frozen=True)
class Overlap:
    split: str
    records: int
    shared: int
    """Its distinct texts that training has too."""
    examples: list[str]
    passed: bool


@dataclass(frozen=True)
class Leak:
    split: str
    kind: str
    n: int
    accuracy: float | None
    """None, like `null` and `passed`, where there are too few questions to probe."""
    null: float | None
    passed: bool | None


@dataclass(frozen=True)
class Checked:
    data: str
    passed: bool
    repeats: int
    """Within training. They waste steps, and fail no gate."""
    dropped: int
    """Repeats and overlaps that were dropped before the check."""
    margin: float
    duplicates: list[Overlap]
    leaks: list[Leak]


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
) -> Checked:
    """Check a data set as it is, or else the labelled rows of the log.

    With `drop_duplicates`, check what `log simulate` and `train --labels` would keep of it.
    """
    margin = MARGIN if margin is None else margin
    if not 0 <= margin <= 1:
        raise InputError(f"--margin is {margin}, but must be from 0 to 1.")
    if dataset is None:
        if options is not None or drop_duplicates or columns or encoding:
            raise InputError("Those flags describe a data set, and none is named.")
        return _check(context, *_of_log(context), margin, 0)
    data = labels.dataset(context, dataset, columns, encoding)
    count, names, splits, dropped = posing.option_count(options, data), data.labels, data.splits, 0
    if drop_duplicates:
        parts = posing.partition(data, context.on_event, share=0)
        splits, dropped = {"train": parts.train} | parts.held_out, parts.repeats + parts.overlaps
    posed = {
        split: gold_rows(posing.offer(examples, names, count, posing.split_seed(split)))
        for split, examples in splits.items()
    }
    return _check(context, data.name, posed, margin, dropped)


def _of_log(context: Context) -> tuple[str, dict[str, list[Gold]]]:
    with reading(context) as db:
        log = find_log(db, context)
        splits = {name: gold.read(db, log.log_id, name) for name in gold.splits(db, log.log_id)}
    if not splits:
        raise InputError(f"The log {log.name} has no labels. Name a data set to check.")
    return log.name, splits


def _check(
    context: Context, name: str, splits: Mapping[str, Sequence[Gold]], margin: float, dropped: int
) -> Checked:
    texts = {
        split: [as_text(json.loads(record[0].state)) for record in posing.records_of(rows)]
        for split, rows in splits.items()
    }
    taught = [posing.fingerprint(text) for split in _TAUGHT for text in texts.pop(split, ())]
    known, duplicates = set(taught), []
    for split, held in texts.items():
        distinct = {posing.fingerprint(text): text for text in held}
        shared = [text for key, text in distinct.items() if key in known]
        duplicates.append(Overlap(split, len(held), len(shared), shared[:_EXAMPLES], not shared))
    leaks = []
    for done, (split, rows) in enumerate(splits.items(), 1):
        leaks += _probe(split, rows, margin)
        context.on_event(Progress("Probing", done, len(splits)))
    passed = all(gate.passed for gate in duplicates) and False not in (g.passed for g in leaks)
    return Checked(name, passed, len(taught) - len(known), dropped, margin, duplicates, leaks)


def _probe(split: str, rows: Sequence[Gold], margin: float) -> list[Leak]:
    """By kind, so that a leak in one isn't diluted by the others."""
    by_kind: defaultdict[str, list[leak.Posed]] = defaultdict(list)
    catalogue = Catalogue()
    for row in rows:
        field = catalogue.field(row)
        by_kind[field.kind].append(leak.Posed(*_wording(field), field.keys.index(row.answer)))
    return [
        Leak(split, kind, **vars(leak.probe(questions, margin)))
        if len(questions) >= leak.FEWEST_QUESTIONS
        else Leak(split, kind, len(questions), None, None, None)
        for kind, questions in by_kind.items()
    ]


def _wording(field: Field) -> tuple[str, tuple[str, ...]]:
    options = (f"{option.name} {as_text(option.description)}".strip() for option in field.options)
    return as_text(field.instructions), tuple(options)
