"""Pages about making heads: `train`, `select`, `correct` and `profiles`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label, make_interval_columns
from decisiontool.report.pages import off_policy

if TYPE_CHECKING:
    from decisiontool.runs.profile_listing import ProfileSummary
    from decisiontool.stats.verdicts import BaselineComparison
    from decisiontool.training.model_selection import SelectResult
    from decisiontool.training.recalibration import CalibrationResult
    from decisiontool.training.train_result import TrainResult

_CRITERION = Column("held-out log-likelihood", essential=True)


def describe_training(result: TrainResult) -> Iterator[PageBlock]:
    yield from _stacked(result) if result.stacked else _by_gradient(result)
    yield from off_policy.describe_flip_rates(result)


def _stacked(result: TrainResult) -> Iterator[PageBlock]:
    text = f"Trained {result.run} on {format_count(result.n, 'interaction')} in {result.seconds:.0f} s."
    if result.pending == result.n:
        yield (
            f"{text} The log has no outcomes, so this head only imitates its logger, mistakes "
            "included. Its confidence is the chance that the logger would agree."
        )
        return
    if result.pending:
        text += f" {result.pending:,} of them are pending, and taught it by their logged picks."
    yield f"{text} Its confidence is calibrated."
    if result.baseline is not None:
        yield from _against_baseline(result.baseline)


def _against_baseline(found: BaselineComparison) -> Iterator[PageBlock]:
    tallies = {"this head": found.head, "baseline": found.baseline, "logger": found.logger}
    yield Table(
        f"Out-of-fold picks, judged by {format_count(found.n, 'logged outcome')}",
        [label(""), *(Column(title, essential=True) for title in ("right", "wrong", "unknown"))],
        [[name, *map(formatting.format_number, astuple(tally))] for name, tally in tallies.items()],
    )
    if found.head.unknown or found.baseline.unknown:
        yield (
            "A pick is unknown where the logger's action failed and another option was picked. "
            "`decisiontool eval` estimates the accuracy with those rows included."
        )
    text = "The baseline is logistic regression on the successes, with embeddings and TF-IDF. "
    if found.kept_baseline:
        yield f"{text}It did better than the stacked model, so the head answers with it."
        return
    words = {
        "better": "better than",
        "worse": "worse than",
        "unresolved": "not shown to differ from",
    }
    gap = formatting.format_number(found.lead.value, "", "+")
    if interval := formatting.format_interval(found.lead, "", "+"):
        gap += f" {interval}"
    yield f"{text}The head is {words[found.verdict]} it: {gap}, counting an unknown pick as half."


def _by_gradient(result: TrainResult) -> Iterator[PageBlock]:
    kept = f"Kept step {result.selected_step:,} of {result.steps:,}"
    if result.fold_steps:
        steps = ", ".join(f"{step:,}" for step in result.fold_steps)
        kept = f"Its folds kept steps {steps} of {result.steps:,}"
        kept += f", at temperature {result.temperature:.3f}"
    elif result.temperature is not None and result.steps == 1 and result.labels is None:
        kept = f"Fitted temperature {result.temperature:.3f}"
    rows = format_count(result.n, "interaction" if result.labels is None else "labelled record")
    text = (
        f"Trained {result.run} on {rows} in {result.seconds:.0f} s ({result.device}). {kept}, "
        f"which took the held-out log-likelihood from {result.start_criterion:.3f} to "
        f"{result.criterion:.3f}."
    )
    if result.temperature is not None and result.labels is not None:
        text += f" Its temperature is {result.temperature:.3f}."
    if {"clipped", "weights"} <= result.counts.keys():
        text += " {clipped:,} of {weights:,} weights were clipped.".format_map(result.counts)
    yield text


def describe_selection(result: SelectResult, checkpoints: bool) -> Iterator[PageBlock]:
    if len(result.candidates) > 1:
        yield _ranking(result)
    elif checkpoints and result.checkpoints and not result.stacked:
        yield Table(
            f"Checkpoints of {result.head}",
            [Column("step", essential=True), Column("training loss"), _CRITERION, label("")],
            [
                [f"{p.step:,}", f"{p.loss:.4f}", f"{p.criterion:.4f}", "selected" * p.selected]
                for p in result.checkpoints
            ],
        )
    if result.head != result.against:
        yield from _evidence(result)
    if result.promoted:
        under = f", under policy {result.policy}" if result.policy else ""
        yield f"{result.head} is the live head{under}."


def _ranking(result: SelectResult) -> Table:
    return Table(
        f"Best first, on {format_count(result.ranked_on, 'row')} that none of them trained on",
        [
            label("head"),
            Column("log-likelihood"),
            Column("gap to the best"),
            Column("accuracy", essential=True),
            label("verdict"),
        ],
        [
            [
                each.head,
                f"{each.criterion:.4f}",
                formatting.format_estimate(each.behind, "", "+") if each.behind else "",
                formatting.format_estimate(each.accuracy, "") if each.accuracy else "n/a",
                each.verdict or "",
            ]
            for each in result.candidates
        ],
    )


def _evidence(result: SelectResult) -> Iterator[PageBlock]:
    if result.gain is None:
        yield (
            f"Against {result.against}, {result.head} is unresolved: the log has no outcome that "
            "has judged the two of them."
        )
        return
    rows = format_count(result.held_out, "label" if result.on_labels else "outcome")
    gains = {"accuracy": result.accuracy_gain, "log-likelihood": result.gain}
    yield Table(
        f"{result.head} against {result.against}, on {rows} that neither trained on",
        [label(""), *make_interval_columns("difference")],
        [
            [
                name,
                formatting.format_number(gain.value, "", "+"),
                formatting.format_interval(gain, "", "+") or "n/a",
            ]
            for name, gain in gains.items()
            if gain is not None
        ],
    )
    text = f"Against {result.against} it is {result.verdict}"
    text += f", by {result.decided_by}." if result.decided_by else "."
    if result.also_tuned:
        some = (
            "Those rows"
            if result.also_tuned == result.held_out
            else f"{result.also_tuned:,} of them"
        )
        text += f" {some} also served to tune or calibrate it, which flatters it a little."
    if result.false_right or result.false_wrong:
        text += f" This allows for {off_policy.format_flip_rates(result)}."
    yield text


def describe_calibration(result: CalibrationResult) -> Iterator[PageBlock]:
    change = f"temperature {result.temperature:.3f}"
    if result.method == "backward":
        change = "backward correction"
    text = f"Made {result.head}: {result.parent} with {change}."
    if result.likelihood_before is not None:
        text += (
            f" The held-out log-likelihood of {format_count(result.n, 'row')} went from "
            f"{result.likelihood_before:.4f} to {result.likelihood_after:.4f}."
        )
    yield text
    yield from off_policy.describe_flip_rates(result)


def describe_profiles(summaries: Sequence[ProfileSummary]) -> Iterator[PageBlock]:
    yield Table(
        "",
        [label("profile"), label("head"), label("learner"), label("description")],
        [[p.name, p.head, p.learner, p.description] for p in summaries],
    )


def describe_profile(summary: ProfileSummary) -> Iterator[PageBlock]:
    yield Table(
        f"{summary.name} is valid: {summary.path}",
        [label("key"), label("value")],
        [[key, str(value)] for key, value in flatten_keys(summary.settings) if value is not None],
    )
