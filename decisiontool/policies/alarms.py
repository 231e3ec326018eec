"""Finds where automated answers broke their error limit, and which policies cleared that."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np

from decisiontool.policies.acted_answers import (
    ActedAnswers,
    MonitorInputs,
    PartKey,
    sort_distinct,
    to_datetime,
    to_microseconds,
)
from decisiontool.policies.policy_versions import PolicyEvidence
from decisiontool.stats import monitoring
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_runtime.arrays import Flags, Ints
from decisiontool_store.serving.policies import Policy

EvidenceSource = Literal["outcomes", "review"]


@dataclass(frozen=True)
class Alarm:
    question: str
    option: str | None
    max_risk: float
    """The limit that was broken."""
    since: datetime
    """When the bad period began, rounded down to a second."""
    source: EvidenceSource
    stretch: Share
    """Errors in the bad period, or among the answers that the review drew."""
    cleared_by: int | None
    """The policy that cleared the alarm, or None while the alarm stands."""


@dataclass(frozen=True)
class PartHistory:
    """One part's alarms, and its state since the last alarm that was cleared."""

    key: PartKey
    alarms: list[Alarm]
    current: Ints
    """The indices of the part's answers since then."""
    evidence: float
    stretch: Share


@dataclass(frozen=True)
class _Finding:
    """The strongest evidence that one test found, as the base-10 logarithm of an e-value."""

    source: EvidenceSource
    evidence: float
    stretch: Share
    period: tuple[int, int] | None = None
    """The indices of the answers that began the bad period and raised the alarm, if one did."""


@dataclass(frozen=True)
class _Validation:
    """A risk fit that has been live."""

    version: int
    first_user: Policy
    """The first version that was fitted on the same data."""
    rows_since: datetime | None
    questions: set[str]
    activated: int


def trace_alarms(
    inputs: MonitorInputs, answers: ActedAnswers, keys: list[PartKey], sampled: bool, needed: float
) -> list[PartHistory]:
    """Test each part of the stream, starting again wherever a validated policy cleared an alarm."""
    counted = answers.in_random_sample if sampled else np.ones(len(answers), dtype=bool)
    steps = answers.unit * len(keys) + answers.part
    positions = np.searchsorted(sort_distinct(steps[counted]), steps)
    validations, histories = _list_validations(inputs), []
    for part in np.unique(answers.part):
        (question, option), rows, alarms = keys[part], np.flatnonzero(answers.part == part), []
        while True:
            findings = [
                _test_outcomes(answers, rows[counted[rows]], positions, needed),
                *_test_reviews(answers, rows, inputs.review_spans, needed),
            ]
            periods = [(found.period, found) for found in findings if found.period]
            if not periods:
                break
            (first, last), found = min(periods, key=lambda pair: pair[0][1])
            since = to_datetime(answers.time[first])
            fit = next((v for v in validations if _clears(v, question, since, answers, last)), None)
            promise, cleared_by = float(answers.promise[last]), fit.version if fit else None
            alarms.append(
                Alarm(question, option, promise, since, found.source, found.stretch, cleared_by)
            )
            if fit is None:
                break
            later = (answers.time[rows] >= fit.activated) & (answers.version[rows] >= fit.version)
            rows = rows[np.logical_or.accumulate(later & (rows > last))]
        strongest = max(findings, key=lambda found: found.evidence)
        histories.append(
            PartHistory((question, option), alarms, rows, strongest.evidence, strongest.stretch)
        )
    return histories


def _test_outcomes(stream: ActedAnswers, rows: Ints, positions: Ints, needed: float) -> _Finding:
    """Test the answers in order. Pending ones count as right, which raises no false alarm."""
    if not len(rows):
        return _Finding("outcomes", 0.0, estimate_share(0, 0))
    answers = stream.take(rows)
    _, firsts, step = np.unique(answers.unit, return_index=True, return_inverse=True)
    errors, sizes = np.bincount(step, answers.wrong == 1), np.bincount(step).astype(np.float64)
    rates, limit = errors / sizes, answers.average_by_unit(answers.limit)
    evidence = monitoring.log_wealth(
        errors.astype(np.float64), sizes, limit, positions[rows[firsts]]
    )
    evidence /= math.log(10)

    def find_run(last: int) -> slice:
        return slice(monitoring.find_stretch_start(rates[: last + 1], limit[: last + 1]), last + 1)

    run, period = find_run(int(evidence.argmax())), None
    if evidence.max() >= needed:
        alarm = find_run(int(np.argmax(evidence >= needed)))
        period = int(rows[firsts[alarm.start]]), int(rows[firsts[alarm.stop - 1]])
    stretch = estimate_share(int(errors[run].sum()), int(sizes[run].sum()))
    return _Finding("outcomes", float(evidence.max()), stretch, period)


def _test_reviews(
    stream: ActedAnswers, rows: Ints, spans: list[tuple[int, int]], needed: float
) -> Iterator[_Finding]:
    """Test the answers in each review's span, with the drawn ones standing for the pending ones."""
    for review, (first, last) in enumerate(spans):
        in_span: Flags = (stream.seq >= first) & (stream.seq <= last)
        spanned = rows[in_span[rows]]
        answers = stream.take(spanned)
        framed, wrong = answers.in_review_frame, answers.wrong == 1
        if not (drawn := framed & answers.drawn & answers.known).any():
            continue
        weight = np.divide(drawn, answers.chance, out=np.ones(len(answers)), where=framed)
        wealth = monitoring.log_review_wealth(
            answers.average_by_unit(wrong * weight),
            answers.average_by_unit(answers.limit),
            float(answers.chance[framed].mean()),
            review,
        )
        # The parts share the review's stake by their numbers of answers.
        evidence = wealth / math.log(10) + math.log10(len(answers) / in_span.sum())
        stretch = estimate_share(int(wrong[drawn].sum()), int(drawn.sum()))
        period = (int(spanned[0]), int(spanned[-1])) if evidence >= needed else None
        yield _Finding("review", evidence, stretch, period)


def _list_validations(inputs: MonitorInputs) -> list[_Validation]:
    """List the activations of risk fits, oldest first.

    Fits on newer data than the live policy's are left out, so going back revives an alarm.
    """
    first_users: dict[str, Policy] = {}
    origins: dict[int, Policy] = {}
    for policy in inputs.versions.values():
        data = json.loads(policy.evidence).get("data_sha256")
        origins[policy.version] = first_users.setdefault(data, policy) if data else policy
    validations = []
    for switch in inputs.switches:
        version = switch.policy_version
        evidence: PolicyEvidence = json.loads(inputs.versions[version].evidence)
        is_undone = origins[version].version > origins[inputs.live.version].version
        if evidence.get("max_risk") is not None and not is_undone:
            since = _parse_utc(text) if (text := evidence.get("rows_since")) else None
            questions = {part["question"] for part in evidence["parts"]}
            activated = to_microseconds(switch.created_at)
            validations.append(_Validation(version, origins[version], since, questions, activated))
    return validations


def _parse_utc(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _clears(
    fit: _Validation, question: str, since: datetime, answers: ActedAnswers, raised: int
) -> bool:
    """Return whether the fit's data is new since the answer `raised`, and no older than `since`."""
    return bool(
        question in fit.questions
        and fit.first_user.version > answers.version[raised]
        and to_microseconds(fit.first_user.created_at) >= answers.time[raised]
        and (fit.rows_since is None or fit.rows_since >= since)
    )
