"""Computes an evidence folder's tables from its per-record files, and renders them as Markdown.

`report --verify` recomputes both for folders that earlier releases wrote, so the keys, the captions
and the layout can change only with a new format version.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeAlias, TypeVar

import numpy as np

from decisiontool.artifacts.folder_format import format_table
from decisiontool.escaping import escape_markdown
from decisiontool.evaluation.prediction_records import PredictionTable
from decisiontool.stats import bootstrap, off_policy_curves, task_metrics
from decisiontool.stats.bootstrap import Slack
from decisiontool.stats.metrics import (
    ECE_BINS,
    ENTROPY_SUFFIX,
    METRICS,
    Metric,
    confidence_bin,
    count_weighted_mean,
)
from decisiontool.stats.scores import MetricInputs
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.routing.router import route
from decisiontool_runtime.routing.rules import Rules

EvidenceTable: TypeAlias = list[dict[str, Any]]
Key = TypeVar("Key", bound=Hashable)

HIGH_CONFIDENCE = 0.85
REJECTION_COVERAGE = 0.9
"""The share of rows that each rejection rule keeps."""

_THRESHOLDS = (0.0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)


def build_tables(
    head: PredictionTable, parent: PredictionTable | None, repeats: Mapping[str, PredictionTable]
) -> dict[str, EvidenceTable]:
    gold, predicted = head.classes(head.gold), head.classes(head.cases.top)
    pairs = [(*true, answer) for true, (_, answer) in zip(gold, predicted, strict=True)]
    metrics = _select_metrics(head)
    estimates = bootstrap.estimate_metrics(head.results, [k for k in metrics if k in METRICS])
    for name in [k for k in metrics if k not in METRICS]:
        samples = bootstrap.resample_metric(head.results, metrics[name])
        estimates[name] = bootstrap.summarise(samples, _measure_slack(name, head, samples[0]))
    classes = sorted(task_metrics.score_classes(gold, predicted).items())
    tables = {
        "metrics": [{"metric": k, **asdict(x)} for k, x in estimates.items()],
        "classes": [{"question": q, "class": name, **asdict(x)} for (q, name), x in classes],
        "confusion": [
            {"question": question, "true": true, "predicted": answer, "count": count}
            for (question, true, answer), count in sorted(Counter(pairs).items())
        ],
        "reliability": _build_reliability_table(head),
        "thresholds": [_score_threshold(head, threshold) for threshold in _THRESHOLDS],
        "errors": [
            {"question": question, "true": true, "predicted": answer, **figures}
            for (question, true, answer), figures in _group_errors(head, pairs).items()
        ],
        "traits": [{"trait": k, **x} for k, x in _group_errors(head, head.column("trait")).items()],
        "baselines": build_baseline_table(head),
        "parent": [] if parent is None else compare_with_parent(parent, head),
        "stability": [_score_repeat(name, head, repeat) for name, repeat in repeats.items()],
    }
    return {name: [_replace_nan(row) for row in table] for name, table in tables.items()}


def _replace_nan(row: Mapping[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and np.isnan(v) else v for k, v in row.items()}


def _select_metrics(scored: PredictionTable) -> dict[str, Metric]:
    def confident_errors(results: MetricInputs, counts: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # NaN where no answer is that confident.
            confident = results.confidence >= HIGH_CONFIDENCE
            return count_weighted_mean(1 - results.correct, counts * confident)

    metrics = {
        name: metric for name, metric in METRICS.items() if not name.endswith(ENTROPY_SUFFIX)
    }
    metrics[f"risk_at_{HIGH_CONFIDENCE}"] = confident_errors
    if (scored.tbd_index >= 0).any() or not np.isnan(scored.cases.tbd).all():
        says_tbd = (~route(Rules(), scored.cases).acts).astype(np.float64)
        metrics["tbd_rate"] = lambda _, counts: count_weighted_mean(says_tbd, counts)
    return metrics


def _measure_slack(name: str, scored: PredictionTable, value: float) -> Slack:
    if name in METRICS:
        return bootstrap.measure_slack(name, scored.results)
    # The other metrics are shares: of all the answers, or of the confident ones.
    rows = (scored.results.confidence >= HIGH_CONFIDENCE) | (name == "tbd_rate")
    units = len(np.unique(scored.results.record[rows]))
    return Slack.from_share(value, bootstrap.bound_absent_share(max(units, 1)))


def _mean(values: Floats | Flags) -> float | None:
    return float(values.mean()) if len(values) else None


def _compute_macro_f1(
    head: PredictionTable, answers: Ints, rows: Flags | None = None
) -> float | None:
    return task_metrics.macro_f1_from_labels(
        head.classes(head.gold, rows), head.classes(answers, rows)
    )


def _build_reliability_table(head: PredictionTable) -> EvidenceTable:
    bins = off_policy_curves.measure_calibration(
        head.cases.confidence, head.right.astype(np.float64)
    )
    numbers = np.unique(confidence_bin(head.cases.confidence)).tolist()
    return [
        {"from": number / ECE_BINS, "to": (number + 1) / ECE_BINS, "n": b.n}
        | {"confidence": b.confidence, "accuracy": b.accuracy.value}
        for number, b in zip(numbers, bins, strict=True)
    ]


def _score_threshold(head: PredictionTable, threshold: float) -> dict[str, Any]:
    """Score a policy with only this threshold. If TBD is a class, a deferred case counts as TBD."""
    acts = route(Rules(threshold=threshold), head.cases).acts
    row = {"threshold": threshold, "coverage": _mean(acts), "risk": _mean(~head.right[acts])}
    if (head.tbd_index >= 0).all():
        routed = np.where(acts, head.cases.top, head.tbd_index)
        row["routed_macro_f1"] = _compute_macro_f1(head, routed)
    return row


def _group_errors(head: PredictionTable, keys: Sequence[Key]) -> dict[Key, dict[str, Any]]:
    groups: defaultdict[Key, list[int]] = defaultdict(list)
    for row in np.flatnonzero(~head.right).tolist():
        groups[keys[row]].append(row)
    confidence, margin = head.cases.confidence, head.cases.margin
    return {
        key: {"errors": len(x), "confidence": _mean(confidence[x]), "margin": _mean(margin[x])}
        for key, x in sorted(groups.items(), key=lambda pair: -len(pair[1]))
    }


def score_baseline(
    head: PredictionTable, method: str, answers: Ints, kept: Flags | None = None
) -> dict[str, Any]:
    """Score these answers, given as option indices, on the `kept` rows or on all."""
    kept = np.ones(len(answers), dtype=bool) if kept is None else kept
    return {
        "method": method,
        "coverage": _mean(kept),
        "accuracy": _mean((answers == head.gold)[kept]),
        "macro_f1": _compute_macro_f1(head, answers, kept),
    }


def build_baseline_table(head: PredictionTable) -> EvidenceTable:
    cases, table = head.cases, [score_baseline(head, "top option", head.cases.top)]
    if (head.tbd_index >= 0).any():
        is_tbd = np.arange(head.padded_probabilities.shape[1]) == head.tbd_index[:, None]
        forced = np.where(is_tbd, -1, head.padded_probabilities).argmax(axis=1)
        table.append(score_baseline(head, "forced binary", forced))
    ranks = {"confidence": cases.confidence, "entropy": -cases.entropy, "margin": cases.margin}
    for name, rank in ranks.items():
        # Cutting by position rather than by threshold keeps the coverages equal despite ties.
        position = np.argsort(np.argsort(-rank, kind="stable"))
        kept = position < round(REJECTION_COVERAGE * len(rank))
        table.append(score_baseline(head, f"reject by {name}", cases.top, kept))
    return table


def compare_with_parent(parent: PredictionTable, head: PredictionTable) -> EvidenceTable:
    """Compare each metric with paired intervals. Both tables must hold the same rows in order."""
    table = []
    parent_metrics = _select_metrics(parent).values()
    for (name, metric), other in zip(_select_metrics(head).items(), parent_metrics, strict=False):
        after = bootstrap.resample_metric(head.results, metric)
        before = bootstrap.resample_metric(parent.results, other)
        slacks = _measure_slack(name, head, after[0]), _measure_slack(name, parent, before[0])
        gap = bootstrap.summarise(after - before, Slack.from_sum(zip((1, -1), slacks, strict=True)))
        figures = {"parent": float(before[0]), "head": float(after[0]), "difference": gap.value}
        table.append(_replace_nan({"metric": name, **figures, "low": gap.low, "high": gap.high}))
    return table


def _score_repeat(name: str, head: PredictionTable, repeat: PredictionTable) -> dict[str, Any]:
    by_key = {(row["id"], row["question"]): row for row in head.rows}
    first = PredictionTable([by_key[row["id"], row["question"]] for row in repeat.rows])
    changes = np.abs(first.padded_probabilities - repeat.padded_probabilities)
    return {
        "repeat": name,
        "n": len(repeat.rows),
        "macro_f1": _compute_macro_f1(repeat, repeat.cases.top),
        "changed_answers": int((first.cases.top != repeat.cases.top).sum()),
        "largest_change": float(changes.max()),
    }


_MAX_ROWS = 100

_CAPTIONS = {
    "metrics": f"With 95% bootstrap intervals. risk_at_{HIGH_CONFIDENCE} is the error rate among "
    "the answers that are at least that confident.",
    "classes": "Precision, recall and F1 for each option.",
    "confusion": "How often each right option got each answer.",
    "reliability": "Confidence against accuracy, in 15 equal bins.",
    "thresholds": "What a policy with just that threshold would take, and its error rate. TBD is "
    "always deferred.",
    "errors": "The kinds of error, with their mean confidence and margin.",
    "traits": "The same errors, by what their wording shows.",
    "baselines": "Forced binary never answers TBD. Each rejection rule keeps "
    f"{REJECTION_COVERAGE:.0%} of the rows, and is scored on those alone.",
    "parent": "Against the head that it came from, paired.",
    "stability": "A sample answered again, from freshly loaded weights with nothing cached, under "
    "other seeds and in other batches. It says nothing about training again.",
}


def render_markdown(tables: Mapping[str, EvidenceTable]) -> str:
    lines = ["# Figures", "", "`figures.json` has all of these, unrounded."]
    for name, rows in tables.items():
        lines += ["", f"## {name.capitalize()}", "", escape_markdown(_CAPTIONS[name]), ""]
        lines += _render_confusion(rows) if name == "confusion" else _render_table(rows)
    return "\n".join(lines) + "\n"


def _render_table(rows: EvidenceTable) -> list[str]:
    if not rows:
        return ["None."]
    lines = format_table(list(rows[0]), (row.values() for row in rows[:_MAX_ROWS]))
    return [*lines, "", f"And {len(rows) - _MAX_ROWS:,} more."] if len(rows) > _MAX_ROWS else lines


def _render_confusion(rows: EvidenceTable) -> list[str]:
    """Render the confusions as a matrix if it is small enough to read, or else as a list."""
    names = sorted({row[side] for row in rows for side in ("true", "predicted")})
    if len(names) > 12 or len({row["question"] for row in rows}) > 1:
        return _render_table(rows)
    counts = {(row["true"], row["predicted"]): row["count"] for row in rows}
    return _render_table(
        [{"true": a} | {f"said {b}": counts.get((a, b), 0) for b in names} for a in names]
    )
