"""Pages about making heads: `train`, `select`, `correct` and `profiles`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Column, PageBlock, Table, Verbose, label
from decisiontool.report.pages import off_policy

if TYPE_CHECKING:
    from decisiontool.runs.profile_listing import ProfileSummary
    from decisiontool.stats.verdicts import BaselineComparison
    from decisiontool.training.recalibration import CalibrationResult
    from decisiontool.training.select_result import SelectResult
    from decisiontool.training.train_result import TrainResult

_VERDICTS = {"better": "is better than", "worse": "is worse than"}


def _format_verdict(verdict: str | None) -> str:
    return _VERDICTS.get(verdict or "", "isn't shown to differ from")


def describe_training(result: TrainResult) -> Iterator[PageBlock]:
    rows = format_count(result.n, "interaction" if result.labels is None else "labelled record")
    opening = f"Trained {result.run} on {rows} in {result.seconds:.0f} s."
    yield from (_describe_stack if result.stacked else _describe_gradient_run)(result, opening)
    yield from off_policy.describe_flip_rates(result)


def _describe_stack(result: TrainResult, text: str) -> Iterator[PageBlock]:
    if result.pending == result.n:
        yield (
            f"{text} The log has no outcomes, so this head only imitates its logger, mistakes "
            "included. Its confidence is the chance that the logger would agree."
        )
        return
    if result.pending:
        yield f"{text} {result.pending:,} have no outcome, so it learned from their logged picks."
    else:
        yield f"{text} Its confidence is calibrated on the logged outcomes."
    if result.baseline is not None:
        yield from _describe_baseline(result.baseline)


def _describe_baseline(result: BaselineComparison) -> Iterator[PageBlock]:
    tallies = {"this head": result.head, "baseline": result.baseline, "logger": result.logger}
    rows = [[name, *map(fmt.format_number, astuple(tally))] for name, tally in tallies.items()]
    outcomes = format_count(result.n, "logged outcome")
    columns = [label(""), *Column.numbers("right", "wrong", "unknown")]
    yield Verbose(Table(f"Out-of-fold picks, judged by {outcomes}", columns, rows))
    yield Verbose(
        "The baseline is logistic regression on the successes, with embeddings and TF-IDF."
    )
    has_unknown = result.head.unknown or result.baseline.unknown
    if has_unknown:
        yield Verbose(
            "A pick is unknown if it differs from the logged action, and the outcome doesn't "
            "settle it. `decisiontool eval` estimates the accuracy with those rows included."
        )
    if result.kept_baseline:
        yield "Training chose a simple baseline over the stacked model, so the head uses that."
        return
    text = (
        f"The head {_format_verdict(result.verdict)} a simple baseline: on {outcomes}, its share "
    )
    text += f"of right picks differs by {fmt.format_number(result.lead.value, sign='+')}"
    text += ", with a pick that the log can't judge counted as half." if has_unknown else "."
    if interval := fmt.format_interval(result.lead, sign="+"):
        text += f" Over all cases, the difference in accuracy is within {interval}."
    yield text


def _describe_gradient_run(result: TrainResult, text: str) -> Iterator[PageBlock]:
    text += f" The held-out log-likelihood went from {result.start_criterion:.3f} to "
    text += f"{result.criterion:.3f}."
    if {"clipped", "weights"} <= result.counts.keys():
        text += " {clipped:,} of {weights:,} weights were clipped.".format_map(result.counts)
    yield text
    steps = ", ".join(fmt.format_counts(*result.fold_steps or [result.selected_step]))
    kept = "its folds kept steps" if result.fold_steps else "kept step"
    details = f"Training ran on {result.device}, and {kept} {steps} of {result.steps:,}."
    if result.temperature is not None:
        details += f" The head's temperature is {result.temperature:.3f}."
    yield Verbose(details)


def describe_selection(result: SelectResult, checkpoints: bool) -> Iterator[PageBlock]:
    if len(result.candidates) > 1:
        yield _tabulate_ranking(result)
    elif checkpoints and result.checkpoints and not result.stacked:
        rows = [
            [f"{p.step:,}", f"{p.loss:.4f}", f"{p.criterion:.4f}", "selected" if p.selected else ""]
            for p in result.checkpoints
        ]
        columns = [*Column.numbers("step"), Column("training loss")]
        columns += [*Column.numbers("held-out log-likelihood"), label("")]
        yield Verbose(Table(f"Checkpoints of {result.head}", columns, rows))
    if result.head != result.against:
        yield from _describe_gain(result)
    if result.promoted:
        policy = f", under policy {result.policy}" if result.policy else ""
        yield f"{result.head} is the live head{policy}."


def _tabulate_ranking(result: SelectResult) -> Table:
    columns = [label("head"), Column("log-likelihood"), Column("gap to the best")]
    return Table(
        f"Best first, on {format_count(result.ranked_on, 'row')} that none of them trained on",
        [*columns, *Column.numbers("accuracy"), label("verdict")],
        [
            [
                candidate.head,
                fmt.format_number(candidate.criterion),
                fmt.format_estimate(candidate.behind, sign="+") if candidate.behind else "",
                fmt.format_estimate(candidate.accuracy) if candidate.accuracy else "n/a",
                candidate.verdict or "",
            ]
            for candidate in result.candidates
        ],
    )


def _describe_gain(result: SelectResult) -> Iterator[PageBlock]:
    head, rival = result.head, "the logger" if result.against == "logger" else result.against
    if result.gain is None and result.accuracy_gain is None:
        yield f"{head} can't be compared with {rival}, because no row of the log judges both."
        return
    rows = format_count(result.held_out, "label" if result.on_labels else "row")
    if result.gain and result.accuracy_gain is None:
        yield (
            f"On the {rows} held out in training, the log-likelihood of {head} differs from that "
            f"of {rival} by {fmt.format_estimate(result.gain, sign='+')}. That doesn't show "
            "whether it is more accurate than what acts now, which is what --promote tests."
        )
        return
    gains = {"accuracy": result.accuracy_gain, "log-likelihood": result.gain}
    differences = " and ".join(
        f"{fmt.format_estimate(gain, sign='+')} in {name}" for name, gain in gains.items() if gain
    )
    basis = f", judged by {result.decided_by}" if result.decided_by else ""
    text = f"{head} {_format_verdict(result.verdict)} {rival}{basis}. On {rows} that neither "
    text += f"trained on, the estimated difference, with its 95% interval, is {differences}."
    if result.also_tuned:
        text += f" {off_policy.format_tuning_caveat(result.also_tuned, result.held_out)}"
    if result.false_right or result.false_wrong:
        text += f" This allows for {off_policy.format_flip_rates(result)}."
    if result.labels_wanted:
        text += f" {off_policy.format_review_advice(result.labels_wanted, 'settle it', 'accuracy')}"
    yield text


def describe_refusal(result: SelectResult, *, required: bool, policy: str | None) -> str:
    """Return why a head wasn't promoted, and the ways on that could work."""
    text = f"{result.refused}."
    if required or result.needs_policy or result.run_id is None:
        return text
    if policy is None:
        text += (
            " It can still take the cases that it is sure of: run `policy fit --max-risk 0.05`, "
            "and add --policy latest here."
        )
    return f"{text} --force overrides this."


def get_command_after_selection(result: SelectResult) -> list[str]:
    """Return the next command, or nothing. A promotion is suggested only if it should pass."""
    if result.promoted:
        return ["decide", "some text"]
    if result.run_id is None:
        return []
    if result.accuracy_gain is None:
        return ["eval", result.head]
    if result.verdict == "better" and not result.needs_policy:
        return ["select", result.head, "--promote"]
    if result.labels_wanted:
        return ["review", result.head, "--n", str(result.labels_wanted), "--for", "accuracy"]
    return ["policy", "fit", result.head, "--max-risk", "0.05"]


def describe_calibration(result: CalibrationResult) -> Iterator[PageBlock]:
    change = f"temperature {result.temperature:.3f}"
    if result.method == "backward":
        change = "backward correction"
    text = f"Made {result.head}, which is {result.parent} with {change}."
    if result.likelihood_before is not None:
        text += (
            f" The held-out log-likelihood of {format_count(result.n, 'row')} went from "
            f"{result.likelihood_before:.4f} to {result.likelihood_after:.4f}."
        )
    yield text
    yield from off_policy.describe_flip_rates(result)


def describe_profiles(summaries: Sequence[ProfileSummary]) -> Iterator[PageBlock]:
    rows = [[p.name, p.head, p.learner, p.description] for p in summaries]
    yield Table("", Column.texts("profile", "head", "learner", "description"), rows)


def describe_profile(summary: ProfileSummary) -> Iterator[PageBlock]:
    rows = [[key, str(value)] for key, value in flatten_keys(summary.settings) if value is not None]
    yield Table(f"{summary.name} is valid: {summary.path}", Column.texts("key", "value"), rows)
