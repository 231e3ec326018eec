"""The page of `diagnose`.

Tables of single answers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.formatting import format_estimate, format_share
from decisiontool.report.pages.policies import format_confidence
from decisiontool.stats.metrics import ENTROPY_SUFFIX

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
    from decisiontool.evaluation.diagnose import Diagnosis, PairedChange
    from decisiontool.evaluation.inspection import EvaluationRecords, RecordDetail
    from decisiontool.stats.reward_gradients import GoldLogitShift


_MOST_POSITIONS = 26

_NOISE = {
    "ece": "against gold, uncorrected",
    "backward_ece": "against gold, with the flips undone on the top probability",
    "channel_ece": "against the chance of being logged as right",
    "mean_confidence": "if it matches the next, confidence has sunk to the noisy rate",
    "channel_line": "f + (1 - 2f) accuracy",
}


def describe_diagnosis(result: Diagnosis) -> Iterator[PageBlock]:
    at = result.threshold
    kept, right = format_share(at.kept), format_share(at.accuracy)
    outcome = f"keeps {kept.text} {kept.detail} of them, at accuracy {right.text} {right.detail}"
    yield (
        f"{result.head} on {result.split}: {format_count(result.n, 'answer')}. A threshold of "
        f"{at.threshold:g} {outcome if at.kept.count else 'keeps none'}."
    )
    if result.training is not None:
        yield _training(result)
    if result.last_step is not None:
        yield _change(
            "The last step against the selected one", result.last_step, "last", "selected"
        )
    for change in result.forgetting:
        title = f"Forgetting, on {format_count(change.n, 'answer')} of {change.split}"
        yield _change(title, change, "now", "before")
    yield Table(
        "Answers ranked by confidence and by entropy",
        [label("metric"), *(Column(name, essential=True) for name in ("confidence", "entropy"))],
        [
            [
                formatting.format_metric_name(n),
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
                [formatting.format_metric_name(n), format_estimate(e, n), _NOISE[n]]
                for n, e in result.noise.items()
            ],
        )
    if len(result.by_kind) > 1:
        yield Table(
            "Question types",
            [label("type"), Column("questions"), Column("accuracy", essential=True)],
            [[kind, f"{each.of:,}", format_share(each)] for kind, each in result.by_kind.items()],
        )
    yield from _positions(result)
    if result.rewards:
        yield tabulate_logit_shifts("Which way one step moves the gold logit", result.rewards)


def _training(result: Diagnosis) -> str:
    facts = result.training
    assert facts is not None
    if result.stacked:
        return (
            f"The stack's out-of-fold log-likelihood is {facts.criterion:.3f}. The best possible "
            f"is {result.best_criterion:z.3f}."
        )
    epochs = f" ({facts.selected_epochs:.1f} of {facts.epochs:.1f} epochs)" if facts.epochs else ""
    text = (
        f"Step {facts.selected_step:,} of {facts.steps:,} was selected{epochs}. The held-out "
        f"log-likelihood is {facts.criterion:.3f} there and {facts.last_criterion:.3f} at the "
        f"last: the loss grew by {facts.criterion_growth:.3f}. The best possible is "
        f"{result.best_criterion:z.3f}."
    )
    if facts.weights:
        text += f" {facts.clipped:,} of {facts.weights:,} weights were clipped."
    return text


def _change(title: str, change: PairedChange, first: str, second: str) -> Table:
    return Table(
        title,
        [label("metric"), Column(second), Column(first), Column("change", essential=True)],
        [
            [
                formatting.format_metric_name(name),
                *(formatting.format_number(side.mean, name) for side in (gap.second, gap.first)),
                format_estimate(gap, name, "+"),
            ]
            for name, gap in change.metrics.items()
        ],
    )


def _positions(result: Diagnosis) -> Iterator[PageBlock]:
    if not result.positions:
        yield "Position bias can't be measured here: no choice question varies its options' order."
        return
    shown = result.positions[:_MOST_POSITIONS]
    rest = f" (the first {len(shown)}; --json has all)" if shown != result.positions else ""
    yield Table(
        f"Position bias: accuracy by where the gold option stood{rest}",
        [label("position"), Column("gold"), Column("picked"), Column("accuracy", essential=True)],
        [
            [str(p.position), f"{p.accuracy.of:,}", f"{p.picked:,}", format_share(p.accuracy)]
            for p in shown
        ],
    )


def tabulate_logit_shifts(title: str, rows: Sequence[GoldLogitShift]) -> Table:
    shares = ("lowered", "raised", "unchanged", "identical", "equal_rewards")
    return Table(
        title,
        [
            *map(label, ("reward", "type")),
            Column("n"),
            *(Column(name.replace("_", " "), essential=i < 2) for i, name in enumerate(shares)),
            Column("expected change", essential=True),
        ],
        [
            [
                *(row.reward, row.kind, f"{row.n:,}"),
                *(f"{getattr(row, name):.1%}" for name in shares),
                f"{row.expected:+z.4f}",
            ]
            for row in rows
        ],
        foldable=True,
    )


_MOST_LISTED = 300
_MOST_CHARACTERS = 32


def format_correctness(record: RecordDetail) -> str:
    return {True: "\u2713", False: "\u2717", None: "?"}[record.right]


def tabulate_records(
    entry: LeaderboardEntry,
    own: EvaluationRecords,
    rows: Sequence[int],
    pair: tuple[str, str] | None,
) -> Table:
    cells = [
        [
            r.state or r.id,
            format_correctness(r),
            format_confidence(r.confidence),
            *(truncate_line(x or "?", _MOST_CHARACTERS) for x in (r.answer, r.gold)),
        ]
        for r in map(own.record, rows[:_MOST_LISTED])
    ]
    wrong = int((own.known[list(rows)] == 0).sum())
    title = f"{format_count(wrong, 'error')} in {format_count(len(rows), 'answer')} of {entry.name}"
    if pair is not None:
        title = f"{format_count(len(rows), 'time')} {pair[0]} got {pair[1]}; esc shows all"
    title += f", the first {_MOST_LISTED}" * (len(rows) > _MOST_LISTED)
    texts = (Column(name, numeric=False) for name in ("answer", "right option"))
    return Table(
        title, [label("state"), label(" "), Column("confidence", essential=True), *texts], cells
    )


def tabulate_confused_pairs(confused: Sequence[tuple[str, str, int]]) -> Table:
    rows = [
        [true, truncate_line(said, _MOST_CHARACTERS), f"{n:,}"]
        for true, said, n in confused[:_MOST_LISTED]
    ]
    columns = [label("right option"), label("got"), Column("times", essential=True)]
    return Table("Most confused pairs" if confused else "No known confusions", columns, rows)


def format_head_answer(head: str, record: RecordDetail) -> str:
    return f"{format_correctness(record)} {head}: {record.answer}, {record.confidence:.1%}"
