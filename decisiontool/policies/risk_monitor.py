"""`policy check`: whether the live policy's outcomes break its promise."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, caution, find_log
from decisiontool.errors import InputError
from decisiontool.learning.predictions import number_keys
from decisiontool.logs import settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import policy_lookup
from decisiontool.stats import monitoring
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool_store.serving import decisions, promotions
from decisiontool_store.serving.decisions import ActedField

_MANY_PENDING = 0.5


@dataclass(frozen=True)
class RiskCheck:
    question: str
    option: str | None
    """None for all of the question's answers."""
    risk: Share
    """Errors among the recent answers that have an outcome."""
    pending: int
    evidence: float
    """Against the promise: the e-value, as a power of ten."""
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
    """The strongest evidence first."""


def check_policy(
    context: Context,
    /,
    *,
    max_risk: float | None = None,
    confidence: float = 0.95,
    days: float = 7.0,
    sampled: bool = False,
    flip_rate: flip_spec.FlipSpec | None = None,
) -> PolicyCheckResult:
    """Test whether the answers taken under the live policy stay within its error rate."""
    for flag, value in (("--max-risk", max_risk), ("--confidence", confidence)):
        if value is not None and not 0 < value < 1:
            raise InputError(f"{flag} is {value:g}, but must lie between 0 and 1.")
    if not 0 < days <= 36500:
        raise InputError(f"--days is {days:g}, but must be above 0 and at most 36500.")
    if (given := flip_spec.parse_flip_flag(flip_rate)) == flip_spec.AUTO:
        raise InputError("Errors and flips look alike here, so give the rate: --flip-rate F.")
    with begin_read(context) as db:
        log = find_log(db, context)
    settling.store_inferred_outcomes(context, log)
    with begin_read(context) as db:
        name = OptionCatalog.load(db, log.log_id).get_name
        policy = promotions.get_live_policy(db, log.log_id)
        acted = decisions.list_acted_fields(db, log.log_id, policy.version)
    if (promise := max_risk or policy_lookup.parse_rules(policy).max_risk) is None:
        raise InputError(
            f"The live {policy_lookup.describe_policy(policy)} promises no error rate. Fit one with `policy fit "
            "--max-risk`, or give --max-risk here."
        )
    evidence = json.loads(policy.evidence)
    fitted = (evidence.get("false_right", 0.0), evidence.get("false_wrong", 0.0))
    limit = 1 - FlipRates(*(fitted if given is None else flip_spec.parse_flip_pair(given))).apply(
        1 - promise
    )
    own = {part["option"] for part in evidence.get("parts", ())}
    groups: defaultdict[tuple[str, str | None], list[ActedField]] = defaultdict(list)
    # Counting what is pending as right raises no false alarm, so young errors may count at once.
    settled = settling.get_settled_before(log) or datetime.max
    for row in acted:
        if not sampled or (row.wrong is not None and row.decided_at < settled):
            option = row.label or row.option
            groups[row.question, name(row.question, option) if option in own else None].append(row)
    needed = math.log10(max(len(groups), len(evidence.get("parts", ())), 1) / (1 - confidence))
    parts = [_watched(*key, rows, limit, timedelta(days), needed) for key, rows in groups.items()]
    pending, answered = (sum(x) for x in ([p.pending for p in parts], [p.risk.of for p in parts]))
    if not answered:
        caution(
            context,
            "No answer taken under this policy has an outcome, so nothing was tested.",
            "no_outcomes",
        )
    elif settled == datetime.max and pending > _MANY_PENDING * (pending + answered):
        caution(
            context,
            f"{pending:,} of {pending + answered:,} outcomes are pending, and count as right. If "
            "the others are a random sample, add --sampled.",
            "pending_outcomes",
        )
    parts.sort(key=lambda part: -part.evidence)
    passed = not any(part.broken for part in parts)
    return PolicyCheckResult(
        policy.version, policy.name, passed, promise, confidence, needed, parts
    )


def _watched(
    question: str,
    option: str | None,
    rows: Sequence[ActedField],
    limit: float,
    span: timedelta,
    needed: float,
) -> RiskCheck:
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
