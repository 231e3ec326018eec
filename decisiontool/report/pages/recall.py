"""The lines about `--min-recall` that `policy fit` and `learn` print."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.pages.off_policy import format_review_advice

if TYPE_CHECKING:
    from decisiontool.policies.fitting import PolicyFitResult
    from decisiontool.policies.recall_fitting import RecallResult


def describe_recall(fit: PolicyFitResult) -> Iterator[str]:
    """Describe each promise of a stored policy, or else how each goal stood in its way."""
    several = len({x.question for x in fit.recall} | {x.question for x in fit.parts}) > 1
    for part in fit.recall:
        is_named = several or part.option in ("true", "false")
        name = f"{part.question}: {part.option}" if is_named else part.option
        if part.cutoff is None:
            yield _describe_failure(part, name)
        elif fit.policy is not None:
            yield _describe_promise(fit, part, name)
        elif part.labels_wanted:
            advice = format_review_advice(part.labels_wanted, "let it defer fewer", "recall")
            share = fmt.format_percent(part.deferred)
            yield f"The recall of {name} defers {share}, since unknown rows may be misses. {advice}"


def _describe_promise(fit: PolicyFitResult, part: RecallResult, name: str) -> str:
    text = (
        f"With {'roughly ' if fit.reasons else ''}{100 * (fit.confidence or 0):g}% confidence, at "
        f"least {100 * part.min_recall:g}% of the cases of {name} are answered so or deferred."
    )
    if part.cutoff != 1:
        text += (
            f" Other answers are deferred when its probability is at least {part.cutoff:.3g}, "
            f"which applies to {fmt.format_percent(part.deferred)} of the cases."
        )
    if part.labels_wanted:
        text += " " + format_review_advice(part.labels_wanted, "let it defer fewer", "recall")
    return text


def _describe_failure(part: RecallResult, name: str) -> str:
    text = (
        f"A recall of {100 * part.min_recall:g}% for {name} can't be shown from "
        f"{format_count(part.confirmed, 'confirmed case')}. It needs about "
        f"{part.cases_needed:,} more that the head wasn't trained on, or a lower --min-recall."
    )
    if part.labels_wanted:
        text += " " + format_review_advice(part.labels_wanted, "find them", "recall")
    if part.inherited:
        text += (
            " That goal comes from the earlier policy, and `decisiontool policy set --unset "
            "min_recall --activate` removes it."
        )
    return text
