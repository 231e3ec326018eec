"""The few plain lines that `learn` ends with, and the pages of `review`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from decisiontool.errors import format_count, join_names
from decisiontool.policies.fit_targets import format_limit_flags
from decisiontool.report.blocks import PageBlock, Verbose
from decisiontool.report.pages import cascades
from decisiontool.report.pages.recall import describe_recall

if TYPE_CHECKING:
    from decisiontool.review.session import ReviewResult
    from decisiontool.review.sheets import ReviewExportResult
    from decisiontool.stats.bootstrap import Estimate
    from decisiontool.training.learn import LearnResult

NOTHING_TO_REVIEW = "No row needs a label: the log already shows what a review would."

_VERDICTS = {
    "better": "It is better than",
    "worse": "It is worse than",
    "unresolved": "It isn't shown to be better or worse than",
}


def format_accuracy(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"


def _format_points(gain: Estimate) -> str:
    points = f"{100 * gain.value:+.1f} points"
    if gain.low is None or gain.high is None:
        return f"{points} (no interval)"
    return f"{points} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})"


def describe_learning(result: LearnResult) -> Iterator[PageBlock]:
    added = ""
    if result.imported:
        added = f", {result.imported.added:,} of them new"
    rows = format_count(result.n, "row")
    yield f"Trained {result.run} on {rows} of the log {result.log!r}{added}."
    yield " ".join(_describe_accuracy(result))
    if comparisons := " ".join(_describe_comparisons(result)):
        yield comparisons
    if result.policy is not None:
        yield _describe_policy(result)
        yield from describe_recall(result.policy)
    if result.activated:
        yield f"The head is live, under policy {result.live_policy}."
    elif result.refused:
        kept = f"{result.live_head} stays live, under policy {result.live_policy}"
        outcome = kept if result.live_head else "Nothing goes live"
        yield f"{outcome}. The new head wasn't activated, because {result.refused}."
    if result.alarm:
        yield "The live policy has broken its limit. `decisiontool policy check` says what to do."
    if result.labels_wanted:
        gain = "narrow these figures"
        if result.policy and result.policy.labels_wanted:
            gain = "let it take more cases" if result.policy.policy else "give a threshold"
        yield f"Labelling about {format_count(result.labels_wanted, 'row')} should {gain}."


def _describe_accuracy(result: LearnResult) -> Iterator[str]:
    accuracy = result.metrics["accuracy"]
    if math.isnan(accuracy.value):
        yield "The log has no outcome, so the head only imitates the logger, with unknown accuracy."
        return
    yield f"Its accuracy is about {format_accuracy(accuracy)}."
    if (assumed := result.if_one_right) and (assumed.high or 0) < (accuracy.high or 0) - 0.01:
        yield f"If each case has only one right option, it is at most {assumed.high:.1%}."


def _describe_comparisons(result: LearnResult) -> Iterator[str]:
    if result.accuracy_gain is not None and not math.isnan(result.metrics["accuracy"].value):
        rival = "the logger" if result.against == "logger" else f"the live head, {result.against}"
        yield f"{_VERDICTS[result.verdict]} {rival}: {_format_points(result.accuracy_gain)}."
    if (baseline := result.baseline) is not None:
        if baseline.kept_baseline:
            yield "It answers with the logistic-regression baseline, which did better."
        else:
            lead = _format_points(baseline.lead)
            yield f"{_VERDICTS[baseline.verdict]} a logistic-regression baseline: {lead}."


def _describe_policy(result: LearnResult) -> str:
    fit = result.policy
    assert fit is not None and fit.limit is not None
    if fit.cascade is not None:
        return f"{cascades.describe_promise(fit)} That is policy {fit.policy}."
    if fit.curve:
        remedy = "" if fit.labels_wanted else f" {cascades.suggest_remedy(fit)}"
        return f"The head isn't shown to earn any case from the language model yet.{remedy}"
    limit = f"{100 * fit.limit:g}%"
    if fit.policy is not None:
        return (
            f"It can take {fit.coverage:.1%} of cases alone, with about {fit.risk:.1%} of those "
            f"wrong, and at most {limit} at {fit.confidence:.0%} confidence (policy {fit.policy})."
        )
    if any(part.cutoff is None for part in fit.recall):
        return "No policy qualifies."
    text = f"No share of cases is shown to be safe for it to take alone at {limit} errors."
    if fit.labels_wanted:
        return text
    assumed = result.if_one_right
    if assumed and (assumed.low or 0) > (result.metrics["accuracy"].low or 0) + 0.01:
        return (
            f"{text} If each case has only one right option, run `decisiontool log assume "
            "--one-right` and learn again."
        )
    if fit.rows_needed:
        return f"{text} That needs a looser limit, or about {fit.rows_needed:,} more rows."
    return f"{text} More labels wouldn't change that, but a looser limit might."


def list_next_commands(
    result: LearnResult, row_flags: list[str], profile: str | None, head_only: bool
) -> Iterator[list[str]]:
    """Yield commands that keep the rows and the profile, so that they concern the same head."""
    fit = result.policy
    same = [*row_flags, "--profile", profile] if profile else row_flags
    if result.labels_wanted:
        yield ["review", "--n", str(result.labels_wanted), *row_flags]
    if fit is None:
        yield ["learn", "--max-risk", "0.05", *same]
    elif result.activated:
        # Only the user knows the flags or the profile that name a cascade's model.
        yield ["report"] if fit.cascade else ["decide", "some text"]
    elif fit.policy is not None and not result.refused:
        limit = format_limit_flags(fit.method, fit.limit or 0)
        yield ["learn", *limit, *(["--head-only"] if head_only else []), "--activate", *same]


def describe_review_export(result: ReviewExportResult) -> Iterator[PageBlock]:
    if not result.rows:
        yield NOTHING_TO_REVIEW
        return
    yield (
        f"Wrote {format_count(result.rows, 'row')} to {result.output}. Fill in the column `label` "
        "from the top down. You can stop anywhere, and leave a label blank if you can't tell."
    )
    if not result.options:
        yield "The column `options` lists each row's options."
        return
    yield Verbose(
        f"The options are: {', '.join(result.options)}.",
        brief=f"The options are: {join_names(result.options, 12)}.",
    )


def describe_review(result: ReviewResult) -> Iterator[str]:
    if not (result.labelled or result.skipped):
        yield (
            "No row was labelled, so nothing has changed." if result.waiting else NOTHING_TO_REVIEW
        )
        return
    text = f"Recorded {format_count(result.added, 'label')} in the log {result.log!r}."
    if earlier := result.labelled - result.added:
        text += f" It already had {earlier:,} from this review."
    if result.skipped:
        text += f" The {format_count(result.skipped, 'skipped row')} will count as unknown."
    if result.waiting:
        text += f" The review has {format_count(result.waiting, 'more row')}."
    yield text
    if result.labelled and result.accuracy and not math.isnan(result.accuracy.value):
        yield f"The head's accuracy is now about {format_accuracy(result.accuracy)}."


def get_command_after_review(result: ReviewResult) -> list[str]:
    return ["learn", *format_limit_flags(result.method, result.limit)]
