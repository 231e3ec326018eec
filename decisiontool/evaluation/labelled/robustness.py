"""Asks a head again with shuffled options or with altered media, and measures its speed."""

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
from decisiontool.learning.resources import Resources
from decisiontool.logs.option_catalog import GroupedRows
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_runtime.arrays import Floats
from decisiontool_runtime.heads.predictor import Predictor
from decisiontool_runtime.schema.media import list_media_files, list_media_keys, map_media_files
from decisiontool_runtime.schema.records import Content, Field, Record
from decisiontool_store.gold import GoldLabel

_MAX_SHUFFLED, _MAX_TIMED_ALONE, _MAX_BATCH = 500, 50, 128


@dataclass(frozen=True)
class OrderSensitivity:
    changed: Share
    """The share of choice questions whose top option changes when the options are shuffled."""
    total_variation: float
    """The mean total variation distance between the probabilities before and after."""


@dataclass(frozen=True)
class MediaCheck:
    """Accuracy on the records that have media."""

    right: Share
    missing: Share
    mismatched: Share | None
    """The accuracy with another record's files, or None if no two records have different files."""


@dataclass(frozen=True)
class SpeedResult:
    """The time from a record to its probabilities, for states that no cache holds."""

    p50_ms: float
    p95_ms: float
    timed_alone: int
    records_per_second: float | None
    batch: int
    peak_memory_mb: float | None
    """The peak of the whole process, including the evaluation."""
    peak_gpu_memory_mb: float | None
    device: str
    threads: int
    tokens: float
    """This and the following fields are means over the timed records."""
    fields: float
    options: float
    files: float


def _select_records(
    grouped: GroupedRows[GoldLabel], chosen: Sequence[int]
) -> tuple[list[Record], list[int]]:
    """Return the chosen records, and the indices of their fields among all fields."""
    ends = np.cumsum([len(record.fields) for record in grouped.records]).tolist()
    records = [grouped.records[i] for i in chosen]
    spans = (range(ends[i] - len(r.fields), ends[i]) for i, r in zip(chosen, records, strict=True))
    return records, [index for span in spans for index in span]


def measure_order_sensitivity(
    head: Predictor, grouped: GroupedRows[GoldLabel], predictions: LabelledPredictions
) -> OrderSensitivity | None:
    def is_choice(field: Field) -> bool:
        return field.kind == "choice" and len(field.options) > 1

    eligible = [i for i, record in enumerate(grouped.records) if any(map(is_choice, record.fields))]
    if not eligible:
        return None
    sampled = [eligible[i] for i in sampling.sample_indices(len(eligible), _MAX_SHUFFLED)]
    (records, indices) = _select_records(grouped, sampled)
    random = np.random.default_rng(0)
    orders = []

    def shuffle(field: Field) -> Field:
        order = random.permutation(len(field.options))
        orders.append(order[::-1] if (np.diff(order) > 0).all() else order)
        return replace(field, options=tuple(field.options[k] for k in orders[-1]))

    shuffled = [
        replace(r, fields=tuple(map(shuffle, filter(is_choice, r.fields)))) for r in records
    ]
    before = predictions.probabilities[[p for p in indices if is_choice(predictions.fields[p])]]
    pairs = [
        (old[: len(order)], new[np.argsort(order)])
        for old, new, order in zip(
            before, head.predict(shuffled).probabilities, orders, strict=True
        )
    ]
    # The tolerance keeps a tie that rounding breaks the other way from counting as a change.
    changed = sum(bool(new.max() - new[old.argmax()] > 1e-5) for old, new in pairs)
    moved = fmean(abs(old - new).sum() / 2 for old, new in pairs)
    return OrderSensitivity(estimate_share(changed, len(pairs)), moved)


def check_media(
    head: Predictor, grouped: GroupedRows[GoldLabel], predictions: LabelledPredictions
) -> MediaCheck | None:
    eligible = [i for i, record in enumerate(grouped.records) if list_media_keys(record.state)]
    if not eligible:
        return None
    records, indices = _select_records(grouped, eligible)

    def score(probabilities: Floats) -> Share:
        right = probabilities.argmax(axis=1) == predictions.gold[indices]
        return estimate_share(int(right.sum()), len(indices))

    def score_with(states: Sequence[Content]) -> Share:
        altered = [replace(record, state=s) for record, s in zip(records, states, strict=True)]
        return score(head.predict(altered).probabilities)

    swapped = _swap_media_files([record.state for record in records])
    return MediaCheck(
        right=score(predictions.probabilities[indices]),
        missing=score_with([map_media_files(record.state, None) for record in records]),
        mismatched=None if swapped is None else score_with(swapped),
    )


def _swap_media_files(states: Sequence[Content]) -> list[Content] | None:
    """Replace each file with a random other file of its medium, whatever the labels are."""
    pools: dict[str, dict[str, str]] = {}
    for medium, file in (pair for state in states for pair in list_media_files(state)):
        pools.setdefault(medium, {})[identify_file(file)] = file
    if any(len(pool) < 2 for pool in pools.values()):
        return None
    swaps: dict[str, str] = {}
    for pool in pools.values():
        ring = np.random.default_rng(0).permutation(list(pool)).tolist()
        swaps |= {key: pool[other] for key, other in zip(ring, np.roll(ring, 1), strict=True)}
    return [map_media_files(state, lambda file: swaps[identify_file(file)]) for state in states]


def measure_speed(
    load: Callable[[Resources], Predictor], resources: Resources, records: Sequence[Record]
) -> SpeedResult:
    def cache_key(record: Record) -> str:
        return str((record.state, record.structured))

    distinct = list({cache_key(record): record for record in records}.values())
    distinct = [distinct[i] for i in np.random.default_rng(0).permutation(len(distinct))]
    count = min(_MAX_TIMED_ALONE, len(distinct) // 2)
    alone, together = distinct[1 : count + 1] or distinct, distinct[count + 1 :][:_MAX_BATCH]
    timed = [*alone, *together]
    with tempfile.TemporaryDirectory() as cache:
        head = load(replace(resources, cache=Path(cache), on_event=ignore_event))

        def time_predict(batch: Sequence[Record]) -> float:
            began = time.perf_counter()
            head.predict(batch)
            return time.perf_counter() - began

        # Warm up first. Loading models and encoding options happen once, not for each record.
        kinds = {(*list_media_keys(r.state), *(f.kind for f in r.fields)): r for r in records}
        timed_keys = set(map(cache_key, timed))
        spare = [r for r in kinds.values() if cache_key(r) not in timed_keys]
        time_predict([distinct[0], *spare])
        p50, p95 = np.percentile(
            [1000 * time_predict([record]) for record in alone], [50, 95]
        ).tolist()
        rate = len(together) / time_predict(together) if together else None
        tokens = fmean(fit.tokens for fit in head.fits(timed))
    usage = head.measure_device()
    return SpeedResult(
        p50,
        p95,
        len(alone),
        rate,
        len(together),
        _measure_peak_memory(),
        peak_gpu_memory_mb=usage.peak_gpu_memory_mb,
        device=usage.device,
        threads=usage.threads,
        tokens=tokens,
        fields=fmean(len(record.fields) for record in timed),
        options=fmean(len(f.options) for record in timed for f in record.fields),
        files=fmean(len(list_media_files(record.state)) for record in timed),
    )


def _measure_peak_memory() -> float | None:
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
