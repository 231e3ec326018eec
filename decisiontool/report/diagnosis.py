"""The page of `diagnose`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Column, Table, label
from decisiontool.report.figures import estimate_cell, share_cell
from decisiontool.stats.metrics import BY_ENTROPY

if TYPE_CHECKING:
    from decisiontool.stats.rewards import Movement
    from decisiontool.workflows.diagnose import Change, Diagnosis

_MOST_POSITIONS = 26

_NOISE = {
    "ece": "against gold, uncorrected",
    "backward_ece": "against gold, with the flips undone on the top probability",
    "channel_ece": "against the chance of being logged as right",
    "mean_confidence": "if it matches the next, confidence has sunk to the noisy rate",
    "channel_line": "f + (1 - 2f) accuracy",
}


def diagnosis(result: Diagnosis) -> Iterator[Block]:
    at = result.threshold
    kept, right = share_cell(at.kept), share_cell(at.accuracy)
    outcome = f"keeps {kept.text} {kept.detail} of them, at accuracy {right.text} {right.detail}"
    yield (
        f"{result.head} on {result.split}: {counted(result.n, 'answer')}. A threshold of "
        f"{at.threshold:g} {outcome if at.kept.count else 'keeps none'}."
    )
    if result.training is not None:
        yield _training(result)
    if result.last_step is not None:
        yield _change(
            "The last step against the selected one", result.last_step, "last", "selected"
        )
    for change in result.forgetting:
        title = f"Forgetting, on {counted(change.n, 'answer')} of {change.split}"
        yield _change(title, change, "now", "before")
    yield Table(
        "Answers ranked by confidence and by entropy",
        [label("metric"), *(Column(name, essential=True) for name in ("confidence", "entropy"))],
        [
            [
                figures.title(n),
                *(estimate_cell(result.selective[n + by], n) for by in ("", BY_ENTROPY)),
            ]
            for n in result.selective
            if not n.endswith(BY_ENTROPY)
        ],
    )
    if result.noise:
        yield Table(
            f"Calibration at a flip rate of {result.flip_rate:g}",
            [label("metric"), Column("value", essential=True), Column("", numeric=False)],
            [[figures.title(n), estimate_cell(e, n), _NOISE[n]] for n, e in result.noise.items()],
        )
    if len(result.by_kind) > 1:
        yield Table(
            "Question types",
            [label("type"), Column("questions"), Column("accuracy", essential=True)],
            [[kind, f"{each.of:,}", share_cell(each)] for kind, each in result.by_kind.items()],
        )
    yield from _positions(result)
    if result.rewards:
        yield movements("Which way one step moves the gold logit", result.rewards)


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


def _change(title: str, change: Change, first: str, second: str) -> Table:
    return Table(
        title,
        [label("metric"), Column(second), Column(first), Column("change", essential=True)],
        [
            [
                figures.title(name),
                *(figures.number(side.mean, name) for side in (gap.second, gap.first)),
                estimate_cell(gap, name, "+"),
            ]
            for name, gap in change.metrics.items()
        ],
    )


def _positions(result: Diagnosis) -> Iterator[Block]:
    if not result.positions:
        yield "Position bias can't be measured here: no choice question varies its options' order."
        return
    shown = result.positions[:_MOST_POSITIONS]
    rest = f" (the first {len(shown)}; --json has all)" if shown != result.positions else ""
    yield Table(
        f"Position bias: accuracy by where the gold option stood{rest}",
        [label("position"), Column("gold"), Column("picked"), Column("accuracy", essential=True)],
        [
            [str(p.position), f"{p.accuracy.of:,}", f"{p.picked:,}", share_cell(p.accuracy)]
            for p in shown
        ],
    )


def movements(title: str, rows: Sequence[Movement]) -> Table:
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
