"""The page of `diagnose`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.formatting import format_estimate, format_metric_name, format_number
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.diagnose import Diagnosis, PairedChange
    from decisiontool.stats.reward_gradients import GoldLogitShift


_MAX_POSITIONS = 26

_NOISE_MEANINGS = {
    "ece": "against gold, uncorrected",
    "backward_ece": "against gold, with the flips undone on the top probability",
    "channel_ece": "against the chance of being logged as right",
    "mean_confidence": "if it equals the next row, the head has learned the noise",
    "channel_line": "f + (1 - 2f) accuracy",
}


def describe_diagnosis(result: Diagnosis) -> Iterator[PageBlock]:
    point = result.threshold
    coverage, accuracy = format_estimate(point.kept), format_estimate(point.accuracy)
    effect = f"{coverage} of them, at accuracy {accuracy}" if point.kept.count else "none"
    yield (
        f"{result.head} on {result.split}: {format_count(result.n, 'answer')}. A threshold of "
        f"{point.threshold:g} keeps {effect}."
    )
    if result.training is not None:
        yield _format_training(result)
    if result.last_step is not None:
        title = "The last step against the selected one"
        yield _tabulate_change(title, result.last_step, "last", "selected")
    for change in result.forgetting:
        title = f"Forgetting, on {format_count(change.n, 'answer')} of {change.split}"
        yield _tabulate_change(title, change, "now", "before")
    yield Table(
        "Answers ranked by confidence and by entropy",
        [label("metric"), *Column.numbers("confidence", "entropy")],
        [
            [
                format_metric_name(n),
                *(format_estimate(result.selective[n + by], n) for by in ("", ENTROPY_SUFFIX)),
            ]
            for n in result.selective
            if not n.endswith(ENTROPY_SUFFIX)
        ],
    )
    if result.noise:
        yield Table(
            f"Calibration at a flip rate of {result.flip_rate:g}",
            [label("metric"), Column("value", essential=True), Column("", numeric=False)],
            [
                [format_metric_name(n), format_estimate(e, n), _NOISE_MEANINGS[n]]
                for n, e in result.noise.items()
            ],
        )
    if len(result.by_kind) > 1:
        yield Table(
            "Question types",
            [label("type"), Column("questions"), Column("accuracy", essential=True)],
            [
                [kind, f"{share.of:,}", format_estimate(share)]
                for kind, share in result.by_kind.items()
            ],
        )
    yield from _describe_position_bias(result)
    if result.rewards:
        yield tabulate_logit_shifts("Which way one step moves the gold logit", result.rewards)


def _format_training(result: Diagnosis) -> str:
    stats = result.training
    assert stats is not None
    if result.stacked:
        return (
            f"The stack's out-of-fold log-likelihood is {stats.criterion:.3f}. The best possible "
            f"is {result.best_criterion:z.3f}."
        )
    epochs = f" ({stats.selected_epochs:.1f} of {stats.epochs:.1f} epochs)" if stats.epochs else ""
    text = (
        f"Step {stats.selected_step:,} of {stats.steps:,} was selected{epochs}. The held-out "
        f"log-likelihood is {stats.criterion:.3f} there and {stats.last_criterion:.3f} at the "
        f"last step, so the loss grew by {stats.criterion_growth:.3f}. The best possible is "
        f"{result.best_criterion:z.3f}."
    )
    if stats.weights:
        text += f" {stats.clipped:,} of {stats.weights:,} weights were clipped."
    return text


def _tabulate_change(title: str, change: PairedChange, first: str, second: str) -> Table:
    return Table(
        title,
        [label("metric"), Column(second), Column(first), Column("change", essential=True)],
        [
            [
                format_metric_name(name),
                *(format_number(side.mean, name) for side in (gap.second, gap.first)),
                format_estimate(gap, name, "+"),
            ]
            for name, gap in change.metrics.items()
        ],
    )


def _describe_position_bias(result: Diagnosis) -> Iterator[PageBlock]:
    if not result.positions:
        yield "Position bias can't be measured here: no choice question varies its options' order."
        return
    positions = result.positions[:_MAX_POSITIONS]
    note = f" (the first {len(positions)}; --json has all)" if positions != result.positions else ""
    yield Table(
        f"Position bias: accuracy by where the gold option stood{note}",
        [label("position"), Column("gold"), Column("picked"), Column("accuracy", essential=True)],
        [
            [str(p.position), f"{p.accuracy.of:,}", f"{p.picked:,}", format_estimate(p.accuracy)]
            for p in positions
        ],
    )


def tabulate_logit_shifts(title: str, rows: Sequence[GoldLogitShift]) -> Table:
    shares = ("lowered", "raised", "unchanged", "identical", "equal_rewards")
    return Table(
        title,
        [
            *Column.texts("reward", "type"),
            Column("n"),
            *(Column(name.replace("_", " "), essential=i < 2) for i, name in enumerate(shares)),
            Column("expected change", essential=True),
        ],
        [
            [
                row.reward,
                row.kind,
                f"{row.n:,}",
                *(f"{getattr(row, name):.1%}" for name in shares),
                f"{row.expected:+z.4f}",
            ]
            for row in rows
        ],
        foldable=True,
    )
