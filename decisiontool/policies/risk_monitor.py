"""Implements `policy check`, which tests whether the live policy keeps its error rate."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context
from decisiontool.errors import InputError
from decisiontool.logs import settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies.fit_targets import check_shares
from decisiontool.policies.policy_versions import PolicyEvidence
from decisiontool.runs import policy_lookup
from decisiontool.stats import monitoring
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.scores import number_keys
from decisiontool_store.serving import decisions, promotions
from decisiontool_store.serving.decisions import ActedField

_MAX_PENDING_SHARE = 0.5


@dataclass(frozen=True)
class RiskCheck:
    question: str
    option: str | None
    """The top option, or None for all of the question's answers."""
    risk: Share
    """Errors among the recent answers that have an outcome."""
    pending: int
    evidence: float
    """The base-10 logarithm of the e-value against the promised error rate."""
    broken: bool
    stretch: Share
    """Errors in the run of answers that gave that evidence."""


@dataclass(frozen=True)
class PolicyCheckResult:
    policy: int
    name: str
    passed: bool
    max_risk: float
    confidence: float
    evidence_needed: float
    parts: list[RiskCheck]
    """The checks, with the strongest evidence first."""


def check_policy(
    context: Context,
    max_risk: float | None,
    confidence: float,
    days: float,
    sampled: bool,
    flip_rate: flip_spec.FlipSpec | None,
) -> PolicyCheckResult:
    """Test whether the answers taken under the live policy stay within its error rate."""
    check_shares({"--max-risk": max_risk, "--confidence": confidence}, margin=0)
    if not 0 < days <= 36500:
        raise InputError(f"--days is {days:g}, but must be above 0 and at most 36500.")
    if (flips := flip_spec.parse_flip_flag(flip_rate)) == flip_spec.AUTO:
        raise InputError(
            "The check can't tell errors from flips. Give the rate with --flip-rate F."
        )
    with settling.begin_log_read(context) as (db, log):
        get_name = OptionCatalog.load(db, log.log_id).get_name
        policy = promotions.get_live_policy(db, log.log_id)
        acted = decisions.list_acted_fields(db, log.log_id, policy.version)
    if (promise := max_risk or policy_lookup.parse_rules(policy).max_risk) is None:
        raise InputError(
            f"The live {policy_lookup.describe_policy(policy)} promises no error rate. Fit one "
            "with `policy fit --max-risk`, or give --max-risk here."
        )
    evidence: PolicyEvidence = json.loads(policy.evidence)
    fitted = (evidence.get("false_right", 0.0), evidence.get("false_wrong", 0.0))
    flip_rates = FlipRates(*(fitted if flips is None else flip_spec.parse_flip_pair(flips)))
    limit = 1 - flip_rates.apply(1 - promise)
    fitted_options = {part["option"] for part in evidence.get("parts", ())}
    groups: defaultdict[tuple[str, str | None], list[ActedField]] = defaultdict(list)
    # Counting pending outcomes as right raises no false alarm, so errors may count before their
    # rows have settled.
    settled = settling.get_settled_before(log) or datetime.max
    for row in acted:
        if not sampled or (row.wrong is not None and row.decided_at < settled):
            option = row.label or row.option
            groups[
                row.question, get_name(row.question, option) if option in fitted_options else None
            ].append(row)
    needed = math.log10(max(len(groups), len(evidence.get("parts", ())), 1) / (1 - confidence))
    parts = [
        _check_group(*key, rows, limit, timedelta(days), needed) for key, rows in groups.items()
    ]
    pending, answered = sum(p.pending for p in parts), sum(p.risk.of for p in parts)
    if not answered:
        message = "No answer taken under this policy has an outcome, so nothing was tested."
        context.caution(message, "no_outcomes")
    elif settled == datetime.max and pending > _MAX_PENDING_SHARE * (pending + answered):
        context.caution(
            f"{pending:,} of {pending + answered:,} outcomes are pending, and count as right. If "
            "the others are a random sample, add --sampled.",
            "pending_outcomes",
        )
    parts.sort(key=lambda part: -part.evidence)
    passed = not any(part.broken for part in parts)
    return PolicyCheckResult(
        policy.version, policy.name, passed, promise, confidence, needed, parts
    )


def _check_group(
    question: str,
    option: str | None,
    rows: Sequence[ActedField],
    limit: float,
    span: timedelta,
    needed: float,
) -> RiskCheck:
    """Test one group's answers against `limit`, by their highest e-value within `span`.

    Answers that share a record or a group count as one step, because they aren't independent.
    """
    record = number_keys(row.unit for row in rows)
    wrong = np.array([bool(row.wrong) for row in rows], dtype=np.float64)
    errors, answers = (np.bincount(record, x).astype(float) for x in (wrong, None))
    wealth = monitoring.log_wealth(errors, answers, limit)
    newest = max((r.decided_at for r in rows if r.wrong is not None), default=rows[-1].decided_at)
    recent = np.array([row.decided_at >= newest - span for row in rows])
    answered = recent & np.array([row.wrong is not None for row in rows])
    peak = int(record[recent][wealth[record[recent]].argmax()])
    evidence = float(wealth[peak] / math.log(10))
    run = slice(int(np.append(0, (errors - limit * answers)[:peak].cumsum()).argmin()), peak + 1)
    stretch = estimate_share(int(errors[run].sum()), int(answers[run].sum()))
    risk = estimate_share(int(wrong[answered].sum()), int(answered.sum()))
    return RiskCheck(
        question, option, risk, int(recent.sum()) - risk.of, evidence, evidence >= needed, stretch
    )
