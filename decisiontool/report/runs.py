"""Pages about making heads: `train`, `select`, `correct` and `profiles`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.dotted import flattened
from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Column, Table, label

if TYPE_CHECKING:
    from decisiontool.workflows.correct import Corrected
    from decisiontool.workflows.profiles import ProfileSummary
    from decisiontool.workflows.select import Selection
    from decisiontool.workflows.train import Trained

_CRITERION = Column("held-out log-likelihood", essential=True)


def trained(result: Trained) -> Iterator[Block]:
    kept = f"Kept step {result.selected_step:,} of {result.steps:,}"
    if result.temperature is not None:
        kept = f"Fitted temperature {result.temperature:.3f}"
    rows = counted(result.n, "interaction" if result.labels is None else "labelled record")
    text = (
        f"Trained {result.run} on {rows} in {result.seconds:.0f} s ({result.device}). {kept}, "
        f"which took the held-out log-likelihood from {result.start_criterion:.3f} to "
        f"{result.criterion:.3f}."
    )
    if {"clipped", "weights"} <= result.counts.keys():
        text += " {clipped:,} of {weights:,} weights were clipped.".format_map(result.counts)
    yield text


def selection(result: Selection, checkpoints: bool) -> Iterator[Block]:
    if len(result.candidates) > 1:
        yield Table(
            "Runs, best first",
            [label("run"), Column("step"), _CRITERION],
            [[c.head, f"{c.selected_step:,}", f"{c.criterion:.4f}"] for c in result.candidates],
        )
    if checkpoints and result.checkpoints:
        yield Table(
            f"Checkpoints of {result.head}",
            [Column("step", essential=True), Column("training loss"), _CRITERION, label("")],
            [
                [f"{p.step:,}", f"{p.loss:.4f}", f"{p.criterion:.4f}", "selected" * p.selected]
                for p in result.checkpoints
            ],
        )
    if result.gain is None:
        yield f"{result.head} was imported, so no outcome of this log has judged it."
    else:
        gain = figures.estimate_cell(result.gain, "", "+")
        size = f"{gain.text} {gain.detail}".strip()
        held_out = f"{counted(result.held_out, 'outcome')} held out; no label was read"
        if result.on_labels:
            held_out = f"{counted(result.held_out, 'label')} held out"
        yield (
            f"Step {result.selected_step:,} best explains the {held_out}. Against {result.against} "
            f"it is {result.verdict}: {size} nats a row, on the rows that also chose it."
        )
    if result.promoted:
        yield f"{result.head} is the live head."


def corrected(result: Corrected) -> Iterator[Block]:
    change = f"temperature {result.temperature:.3f}"
    if result.method == "backward":
        change = "backward correction"
    rate = f" for a flip rate of {result.false_right:g}" if result.false_right else ""
    text = f"Made {result.head}: {result.parent} with {change}{rate}."
    if result.likelihood_before is not None:
        text += (
            f" The log-likelihood of {counted(result.n, 'row')} went from "
            f"{result.likelihood_before:.4f} to {result.likelihood_after:.4f}."
        )
    yield text


def profiles(summaries: Sequence[ProfileSummary]) -> Iterator[Block]:
    yield Table(
        "",
        [label("profile"), label("head"), label("learner"), label("description")],
        [[p.name, p.head, p.learner, p.description] for p in summaries],
    )


def profile(summary: ProfileSummary) -> Iterator[Block]:
    yield Table(
        f"{summary.name} is valid: {summary.path}",
        [label("key"), label("value")],
        [[key, str(value)] for key, value in flattened(summary.settings) if value is not None],
    )
