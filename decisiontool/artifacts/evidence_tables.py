"""The tables of an evidence folder. Each follows from its per-record files alone.

An evidence folder's tables as Markdown.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeAlias, TypeVar

import numpy as np

from decisiontool.escaping import escape_markdown
from decisiontool.evaluation.prediction_records import PredictionTable
from decisiontool.routing.router import route
from decisiontool.routing.rules import Rules
from decisiontool.stats import bootstrap, off_policy_curves, task_metrics
from decisiontool.stats.metrics import (
    ECE_BINS,
    ENTROPY_SUFFIX,
    METRICS,
    Metric,
    confidence_bin,
    count_weighted_mean,
)
from decisiontool.stats.scores import Flags, Floats, Ints, MetricInputs

EvidenceTable: TypeAlias = list[dict[str, Any]]
Key = TypeVar("Key", bound=Hashable)

HIGH_CONFIDENCE = 0.85
REJECTION_COVERAGE = 0.9
"""The share that each rejection rule keeps."""

_THRESHOLDS = (0.0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)


def build_tables(
    own: PredictionTable, parent: PredictionTable | None, repeats: Mapping[str, PredictionTable]
) -> dict[str, EvidenceTable]:
    gold, predicted = own.classes(own.gold), own.classes(own.cases.top)
    pairs = [
        (question, true, said) for (question, true), (_, said) in zip(gold, predicted, strict=True)
    ]
    tables = {
        "metrics": [
            {
                "metric": name,
                **asdict(bootstrap.summarise(bootstrap.resample_metric(own.results, each))),
            }
            for name, each in _metrics(own).items()
        ],
        "classes": [
            {"question": question, "class": name, **asdict(each)}
            for (question, name), each in sorted(
                task_metrics.score_classes(gold, predicted).items()
            )
        ],
        "confusion": [
            {"question": question, "true": true, "predicted": said, "count": count}
            for (question, true, said), count in sorted(Counter(pairs).items())
        ],
        "reliability": _reliability(own),
        "thresholds": [_at_threshold(own, threshold) for threshold in _THRESHOLDS],
        "errors": [
            {"question": question, "true": true, "predicted": said, **figures}
            for (question, true, said), figures in _errors_by(own, pairs).items()
        ],
        "traits": [{"trait": k, **x} for k, x in _errors_by(own, own.column("trait")).items()],
        "baselines": build_baseline_table(own),
        "parent": [] if parent is None else compare_with_parent(parent, own),
        "stability": [_repeat(name, own, again) for name, again in repeats.items()],
    }
    return {name: [_defined(row) for row in table] for name, table in tables.items()}


def _defined(row: Mapping[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and np.isnan(v) else v for k, v in row.items()}


def _metrics(scored: PredictionTable) -> dict[str, Metric]:
    def confident_errors(results: MetricInputs, counts: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # NaN where no answer is that confident.
            return count_weighted_mean(
                1 - results.correct, counts * (results.confidence >= HIGH_CONFIDENCE)
            )

    found = {name: each for name, each in METRICS.items() if not name.endswith(ENTROPY_SUFFIX)}
    found[f"risk_at_{HIGH_CONFIDENCE}"] = confident_errors
    if (scored.tbd_index >= 0).any() or not np.isnan(scored.cases.tbd).all():
        says_tbd = (~route(Rules(), scored.cases).acts).astype(np.float64)
        found["tbd_rate"] = lambda _, counts: count_weighted_mean(says_tbd, counts)
    return found


def _mean(values: Floats | Flags) -> float | None:
    return float(values.mean()) if len(values) else None


def _reliability(own: PredictionTable) -> EvidenceTable:
    bins = off_policy_curves.measure_calibration(own.cases.confidence, own.right.astype(np.float64))
    numbers = np.unique(confidence_bin(own.cases.confidence)).tolist()
    return [
        {"from": number / ECE_BINS, "to": (number + 1) / ECE_BINS, "n": each.n}
        | {"confidence": each.confidence, "accuracy": each.accuracy.value}
        for number, each in zip(numbers, bins, strict=True)
    ]


def _at_threshold(own: PredictionTable, threshold: float) -> dict[str, Any]:
    """Where TBD is a class, a deferred case counts as that class."""
    acts = route(Rules(threshold=threshold), own.cases).acts
    row = {"threshold": threshold, "coverage": _mean(acts), "risk": _mean(~own.right[acts])}
    if (own.tbd_index >= 0).all():
        routed = own.classes(np.where(acts, own.cases.top, own.tbd_index))
        row["routed_macro_f1"] = task_metrics.macro_f1_from_labels(own.classes(own.gold), routed)
    return row


def _errors_by(own: PredictionTable, keys: Sequence[Key]) -> dict[Key, dict[str, Any]]:
    groups: defaultdict[Key, list[int]] = defaultdict(list)
    for row in np.flatnonzero(~own.right).tolist():
        groups[keys[row]].append(row)
    confidence, margin = own.cases.confidence, own.cases.margin
    return {
        key: {"errors": len(x), "confidence": _mean(confidence[x]), "margin": _mean(margin[x])}
        for key, x in sorted(groups.items(), key=lambda pair: -len(pair[1]))
    }


def score_baseline(
    own: PredictionTable, method: str, answers: Ints, kept: Flags | None = None
) -> dict[str, Any]:
    """The figures of these answers, on the rows that are `kept`."""
    kept = np.ones(len(answers), dtype=bool) if kept is None else kept
    return {
        "method": method,
        "coverage": _mean(kept),
        "accuracy": _mean((answers == own.gold)[kept]),
        "macro_f1": task_metrics.macro_f1_from_labels(
            own.classes(own.gold, kept), own.classes(answers, kept)
        ),
    }


def build_baseline_table(own: PredictionTable) -> EvidenceTable:
    cases, table = own.cases, [score_baseline(own, "top option", own.cases.top)]
    if (own.tbd_index >= 0).any():
        is_tbd = np.arange(own.padded_probabilities.shape[1]) == own.tbd_index[:, None]
        table.append(
            score_baseline(
                own, "forced binary", np.where(is_tbd, -1, own.padded_probabilities).argmax(axis=1)
            )
        )
    ranks = {"confidence": cases.confidence, "entropy": -cases.entropy, "margin": cases.margin}
    for name, rank in ranks.items():
        # By place and not by threshold, so that ties can't make the coverages differ.
        place = np.argsort(np.argsort(-rank, kind="stable"))
        kept = place < round(REJECTION_COVERAGE * len(rank))
        table.append(score_baseline(own, f"reject by {name}", cases.top, kept))
    return table


def compare_with_parent(parent: PredictionTable, own: PredictionTable) -> EvidenceTable:
    """On the same rows, paired."""
    table = []
    for (name, ours), theirs in zip(_metrics(own).items(), _metrics(parent).values(), strict=False):
        after = bootstrap.resample_metric(own.results, ours)
        before = bootstrap.resample_metric(parent.results, theirs)
        gap = bootstrap.summarise(after - before)
        figures = {"parent": float(before[0]), "head": float(after[0]), "difference": gap.value}
        table.append(_defined({"metric": name, **figures, "low": gap.low, "high": gap.high}))
    return table


def _repeat(name: str, own: PredictionTable, again: PredictionTable) -> dict[str, Any]:
    by_key = {(row["id"], row["question"]): row for row in own.rows}
    first = PredictionTable([by_key[row["id"], row["question"]] for row in again.rows])
    return {
        "repeat": name,
        "n": len(again.rows),
        "macro_f1": task_metrics.macro_f1_from_labels(
            again.classes(again.gold), again.classes(again.cases.top)
        ),
        "changed_answers": int((first.cases.top != again.cases.top).sum()),
        "largest_change": float(
            np.abs(first.padded_probabilities - again.padded_probabilities).max()
        ),
    }


_MAX_ROWS = 100

_ABOUT = {
    "metrics": f"With 95% bootstrap intervals. risk_at_{HIGH_CONFIDENCE} is the error rate among the "
    "answers that are at least that confident.",
    "classes": "Precision, recall and F1 for each option.",
    "confusion": "How often each right option got each answer.",
    "reliability": "Confidence against accuracy, in 15 equal bins.",
    "thresholds": "What a policy with just that threshold would take, and its error rate. TBD is "
    "always deferred.",
    "errors": "The kinds of error, with their mean confidence and margin.",
    "traits": "The same errors, by what their wording shows.",
    "baselines": f"Forced binary never answers TBD. Each rejection rule keeps {REJECTION_COVERAGE:.0%} of the "
    "rows, and is scored on those alone.",
    "parent": "Against the head that it came from, paired.",
    "stability": "A sample answered again, from freshly loaded weights with nothing cached, under "
    "other seeds and in other batches. It says nothing about training again.",
}


def render_markdown(tables: Mapping[str, EvidenceTable]) -> str:
    lines = ["# Figures", "", "`figures.json` has all of these, unrounded."]
    for name, rows in tables.items():
        lines += ["", f"## {name.capitalize()}", "", escape_markdown(_ABOUT[name]), ""]
        lines += _matrix(rows) if name == "confusion" else _table(rows)
    return "\n".join(lines) + "\n"


def _table(rows: EvidenceTable) -> list[str]:
    if not rows:
        return ["None."]
    lines = [_line(list(rows[0])), "|" + "---|" * len(rows[0])]
    lines += [_line(list(row.values())) for row in rows[:_MAX_ROWS]]
    return lines + ["", f"And {len(rows) - _MAX_ROWS:,} more."] * (len(rows) > _MAX_ROWS)


def _matrix(rows: EvidenceTable) -> list[str]:
    """As a square, where that is small enough to read."""
    names = sorted({row[side] for row in rows for side in ("true", "predicted")})
    if len(names) > 12 or len({row["question"] for row in rows}) > 1:
        return _table(rows)
    counts = {(row["true"], row["predicted"]): row["count"] for row in rows}
    return _table(
        [{"true": a} | {f"said {b}": counts.get((a, b), 0) for b in names} for a in names]
    )


def _line(values: Sequence[Any]) -> str:
    return f"| {' | '.join(map(_cell, values))} |"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:z.4f}"
    return "n/a" if value is None else escape_markdown(str(value))
