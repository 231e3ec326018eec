"""Asking a head again in other ways: with its options reordered, without its media, and timed."""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from decisiontool.data.datasets import sampling
from decisiontool.data.media_files import identify_file
from decisiontool.evaluation.labelled.predictions import LabelledPredictions
from decisiontool.events import ignore_event
from decisiontool.learning.predictor import Predictor, Resources
from decisiontool.logs.option_catalog import GroupedRows
from decisiontool.schema import media
from decisiontool.schema.records import Content, Field, Record
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.scores import Floats
from decisiontool_store.gold import GoldLabel

_REORDERED, _TIMED_ALONE, _TIMED_TOGETHER = 500, 50, 128


@dataclass(frozen=True)
class OrderSensitivity:
    changed: Share
    """Of choice questions, those whose top option changes when the options are shuffled."""
    total_variation: float
    """The mean probability that moves."""


@dataclass(frozen=True)
class MediaCheck:
    """Accuracy on the records that have media."""

    right: Share
    missing: Share
    mismatched: Share | None
    """With another record's files. None if no two records have different ones."""


@dataclass(frozen=True)
class SpeedResult:
    """From the record to its probabilities, for states that no cache holds."""

    p50_ms: float
    p95_ms: float
    timed_alone: int
    records_per_second: float | None
    batch: int
    peak_memory_mb: float | None
    """Of the whole process, the evaluation included."""
    peak_gpu_memory_mb: float | None
    device: str
    threads: int
    tokens: float
    """This and what follows are means over the timed records."""
    fields: float
    options: float
    files: float


def _with_places(
    grouped: GroupedRows[GoldLabel], wanted: Sequence[int]
) -> tuple[list[Record], list[int]]:
    """These records, and where their fields lie among all."""
    ends = np.cumsum([len(record.fields) for record in grouped.records]).tolist()
    records = [grouped.records[i] for i in wanted]
    spans = (range(ends[i] - len(r.fields), ends[i]) for i, r in zip(wanted, records, strict=True))
    return records, [place for span in spans for place in span]


def measure_order_sensitivity(
    head: Predictor, grouped: GroupedRows[GoldLabel], answered: LabelledPredictions
) -> OrderSensitivity | None:
    def is_choice(field: Field) -> bool:
        return field.kind == "choice" and len(field.options) > 1

    having = [i for i, record in enumerate(grouped.records) if any(map(is_choice, record.fields))]
    if not having:
        return None
    some = [having[i] for i in sampling.sample_indices(len(having), _REORDERED)]
    (records, places), random, orders = _with_places(grouped, some), np.random.default_rng(0), []

    def shuffled(field: Field) -> Field:
        order = random.permutation(len(field.options))
        orders.append(order[::-1] if (np.diff(order) > 0).all() else order)
        return replace(field, options=tuple(field.options[k] for k in orders[-1]))

    again = [replace(r, fields=tuple(map(shuffled, filter(is_choice, r.fields)))) for r in records]
    before = answered.probabilities[[p for p in places if is_choice(answered.fields[p])]]
    pairs = [
        (old[: len(order)], new[np.argsort(order)])
        for old, new, order in zip(before, head.predict(again).probabilities, orders, strict=True)
    ]
    # Options that tie but for rounding haven't changed places.
    changed = sum(bool(new.max() - new[old.argmax()] > 1e-5) for old, new in pairs)
    moved = fmean(abs(old - new).sum() / 2 for old, new in pairs)
    return OrderSensitivity(estimate_share(changed, len(pairs)), moved)


def check_media(
    head: Predictor, grouped: GroupedRows[GoldLabel], answered: LabelledPredictions
) -> MediaCheck | None:
    having = [i for i, record in enumerate(grouped.records) if media.list_media_keys(record.state)]
    if not having:
        return None
    records, places = _with_places(grouped, having)

    def accuracy(probabilities: Floats) -> Share:
        return estimate_share(
            int((probabilities.argmax(axis=1) == answered.gold[places]).sum()), len(places)
        )

    def asked(states: Sequence[Content]) -> Share:
        again = [replace(record, state=s) for record, s in zip(records, states, strict=True)]
        return accuracy(head.predict(again).probabilities)

    swapped = _with_others_files([record.state for record in records])
    return MediaCheck(
        right=accuracy(answered.probabilities[places]),
        missing=asked([media.map_media_files(record.state, None) for record in records]),
        mismatched=None if swapped is None else asked(swapped),
    )


def _with_others_files(states: Sequence[Content]) -> list[Content] | None:
    """Each file gives way to another of its medium, drawn at random, whatever its label."""
    pools: dict[str, dict[str, str]] = {}
    for medium, file in (each for state in states for each in media.list_media_files(state)):
        pools.setdefault(medium, {})[identify_file(file)] = file
    if any(len(pool) < 2 for pool in pools.values()):
        return None
    others: dict[str, str] = {}
    for pool in pools.values():
        ring = np.random.default_rng(0).permutation(list(pool)).tolist()
        others |= {own: pool[other] for own, other in zip(ring, np.roll(ring, 1), strict=True)}
    return [
        media.map_media_files(state, lambda file: others[identify_file(file)]) for state in states
    ]


def measure_speed(
    load: Callable[[Resources], Predictor], usual: Resources, records: Sequence[Record]
) -> SpeedResult:
    def case(record: Record) -> str:
        return str((record.state, record.structured))

    distinct = list({case(record): record for record in records}.values())
    distinct = [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]
    count = min(_TIMED_ALONE, len(distinct) // 2)
    alone, together = distinct[1 : count + 1] or distinct, distinct[count + 1 :][:_TIMED_TOGETHER]
    with tempfile.TemporaryDirectory() as cache:
        head = load(replace(usual, cache=Path(cache), on_event=ignore_event))

        def seconds(some: Sequence[Record]) -> float:
            began = time.perf_counter()
            head.predict(some)
            return time.perf_counter() - began

        # Models load at their first use, and options are read once: neither is a record's cost.
        kinds = {(*media.list_media_keys(r.state), *(f.kind for f in r.fields)): r for r in records}
        timed = {case(record) for record in (*alone, *together)}
        spare = [r for r in kinds.values() if case(r) not in timed]
        seconds([distinct[0], *spare])
        p50, p95 = np.percentile([1000 * seconds([record]) for record in alone], [50, 95]).tolist()
        rate = len(together) / seconds(together) if together else None
        tokens = fmean(fit.tokens for fit in head.fits([*alone, *together]))
    usage = head.measure_device()
    return SpeedResult(
        p50,
        p95,
        len(alone),
        rate,
        len(together),
        _peak_memory(),
        peak_gpu_memory_mb=usage.peak_gpu_memory_mb,
        device=usage.device,
        threads=usage.threads,
        tokens=tokens,
        fields=fmean(len(record.fields) for record in (*alone, *together)),
        options=fmean(len(f.options) for record in (*alone, *together) for f in record.fields),
        files=fmean(len(media.list_media_files(record.state)) for record in (*alone, *together)),
    )


def _peak_memory() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
