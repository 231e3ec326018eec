"""The page of `diagnose`, and the dashboard's tables of single answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import (
    Column,
    PageBlock,
    Table,
    label,
    number_columns,
    text_columns,
)
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
    from decisiontool.evaluation.diagnose import Diagnosis, PairedChange
    from decisiontool.evaluation.inspection import EvaluationRecords, RecordDetail
    from decisiontool.stats.reward_gradients import GoldLogitShift


_MAX_POSITIONS, _MAX_ROWS, _MAX_OPTION_LENGTH = 26, 300, 32

_NOISE_MEANINGS = {
    "ece": "against gold, uncorrected",
    "backward_ece": "against gold, with the flips undone on the top probability",
    "channel_ece": "against the chance of being logged as right",
    "mean_confidence": "if it equals the next row, the head has learned the noise",
    "channel_line": "f + (1 - 2f) accuracy",
}


def describe_diagnosis(result: Diagnosis) -> Iterator[PageBlock]:
    point = result.threshold
    coverage, accuracy = fmt.format_estimate(point.kept), fmt.format_estimate(point.accuracy)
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
        [label("metric"), *number_columns("confidence", "entropy")],
        [
            [
                fmt.format_metric_name(n),
                *(fmt.format_estimate(result.selective[n + by], n) for by in ("", ENTROPY_SUFFIX)),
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
                [fmt.format_metric_name(n), fmt.format_estimate(e, n), _NOISE_MEANINGS[n]]
                for n, e in result.noise.items()
            ],
        )
    if len(result.by_kind) > 1:
        yield Table(
            "Question types",
            [label("type"), Column("questions"), Column("accuracy", essential=True)],
            [
                [kind, f"{share.of:,}", fmt.format_estimate(share)]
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
                fmt.format_metric_name(name),
                *(fmt.format_number(side.mean, name) for side in (gap.second, gap.first)),
                fmt.format_estimate(gap, name, "+"),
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
            [
                str(p.position),
                f"{p.accuracy.of:,}",
                f"{p.picked:,}",
                fmt.format_estimate(p.accuracy),
            ]
            for p in positions
        ],
    )


def tabulate_logit_shifts(title: str, rows: Sequence[GoldLogitShift]) -> Table:
    shares = ("lowered", "raised", "unchanged", "identical", "equal_rewards")
    return Table(
        title,
        [
            *text_columns("reward", "type"),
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


def format_correctness(record: RecordDetail) -> str:
    return {True: "\u2713", False: "\u2717", None: "?"}[record.right]


def tabulate_records(
    entry: LeaderboardEntry,
    records: EvaluationRecords,
    rows: Sequence[int],
    pair: tuple[str, str] | None,
) -> Table:
    cells = []
    for record in map(records.record, rows[:_MAX_ROWS]):
        options = (
            truncate_line(x or "?", _MAX_OPTION_LENGTH) for x in (record.answer, record.gold)
        )
        confidence = fmt.format_confidence(record.confidence)
        cells.append([record.state or record.id, format_correctness(record), confidence, *options])
    wrong = int((records.known[list(rows)] == 0).sum())
    title = f"{format_count(wrong, 'error')} in {format_count(len(rows), 'answer')} of {entry.name}"
    if pair is not None:
        title = f"{format_count(len(rows), 'time')} {pair[0]} got {pair[1]}; esc shows all"
    if len(rows) > _MAX_ROWS:
        title += f", the first {_MAX_ROWS}"
    columns = text_columns("state", " ") + number_columns("confidence")
    return Table(title, columns + text_columns("answer", "right option", essential=False), cells)


def tabulate_confused_pairs(confused: Sequence[tuple[str, str, int]]) -> Table:
    rows = [
        [gold, truncate_line(answer, _MAX_OPTION_LENGTH), f"{count:,}"]
        for gold, answer, count in confused[:_MAX_ROWS]
    ]
    columns = text_columns("right option", "got") + number_columns("times")
    return Table("Most confused pairs" if confused else "No known confusions", columns, rows)


def format_head_answer(head: str, record: RecordDetail) -> str:
    return f"{format_correctness(record)} {head}: {record.answer}, {record.confidence:.1%}"
