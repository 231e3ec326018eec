"""Implements `select`, which compares runs on logged outcomes and can promote the best one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from decisiontool import flip_spec
from decisiontool.context import Context, find_log
from decisiontool.data.datasets.locations import VALIDATION
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison import holdout_comparison
from decisiontool.evaluation.comparison.holdout_comparison import (
    HeadComparer,
    HeadScores,
    PairedDifference,
    compare_scores,
)
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.evaluation.off_policy import holdout
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import LabelSource
from decisiontool.logs import settling
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.promotion import promote_run
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats import off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import judge_gain
from decisiontool.training import promotion_gate
from decisiontool.training.feedback_drift import detect_feedback_drift, read_baseline
from decisiontool.training.promotion_gate import Incumbent
from decisiontool.training.select_result import (
    LOGGER,
    CheckpointSummary,
    SelectionCandidate,
    SelectResult,
)
from decisiontool_runtime.deciding.prediction_cases import build_cases
from decisiontool_runtime.routing.pricing import choose_by_price
from decisiontool_runtime.schema.media import MEDIA_KEYS
from decisiontool_store import logs
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunInfo, RunKind


@dataclass(frozen=True, kw_only=True)
class SelectConfig:
    """The arguments of `Workspace.select`, which describes each of them."""

    promote: bool = False
    policy: str | int | None = None
    require: str | None = None
    force: bool = False
    reason: str = ""
    flip_rate: flip_spec.FlipSpec | None = None
    rows: RowFilter = ALL_ROWS
    compare: bool = False
    """Whether to compare a single head with what acts now, even without promoting it."""
    checks_feedback: bool = False
    """Whether to refuse a promotion if the newest outcomes look corrupted, as `require` does."""

    def check(self) -> None:
        if self.require not in (None, "better"):
            raise build_unknown_error("requirement", str(self.require), ["better"])
        if (self.require or self.force or self.policy is not None) and not self.promote:
            raise InputError("--policy, --require and --force go with --promote, which is missing.")
        if self.require and self.force:
            raise InputError("--force can't be combined with --require.")


class _Contender(NamedTuple):
    """What the store holds about one of the named heads."""

    run: Run | None
    original: Run | None
    """The run itself, or the run that it corrects."""
    stored: SelectResult
    """The figures from its training."""
    policy: Policy
    """The policy that it would be promoted under."""
    policy_owner: str
    channels: channel_validation.ChannelEvidence | None
    """The evidence for the policy's conditions, which only a promotion needs."""


def select(context: Context, names: Sequence[str], config: SelectConfig) -> SelectResult:
    """Choose the best of the named heads, on rows that none of them trained on."""
    config.check()
    flip_rate, scope = flip_spec.parse_flip_flag(config.flip_rate), config.rows.scope
    compares = config.compare or config.promote or flip_rate is not None or scope is not None
    reads_outcomes = compares or len(names) > 1
    with settling.begin_settled_read(context, lambda *_: reads_outcomes) as (db, deferred):
        log = find_log(db, context)
        listed = [run_lookup.find_run(db, log, name) for name in names or [run_lookup.LATEST]]
        named = list({run and run.run_id: run for run in listed}.values())
        live = run_lookup.find_run(db, log, run_lookup.LIVE)
        contenders = [_read_contender(db, log, run, live, config) for run in named]
        best = contenders[0]
        if len(named) == 1:
            if best.run is None or best.run.kind == RunKind.START:
                raise InputError(
                    f"{names[0]} was never trained, so there is nothing to select. "
                    "Name a run, or undo promotions with --rollback."
                )
            if config.policy is not None:
                advice = f"`policy fit {best.run.name}` makes one for it."
                policy_lookup.require_compatible(db, best.policy, best.run, advice)
            if not compares:
                return best.stored
        newest = max(filter(None, named), key=lambda run: run.created_at, default=None)
        history = holdout.read_history(deferred, db, log, newest, scope)
        comparer, baseline = HeadComparer(context, db, history, flip_rate, named, live), []
        incumbent = Incumbent.read(db, log, check=config.promote)
        if (config.require or config.checks_feedback) and live:
            baseline = read_baseline(db, history, live, comparer.provenance[live.run_id].stored)
    if len(named) > 1:
        best = _rank(context, comparer, contenders)
    result, pair = _compare_with_incumbent(context, comparer, best, incumbent)
    if comparer.noise_model is not None:
        result = replace(result, **asdict(comparer.noise_model.channel))
    if not config.promote:
        return result
    objection = _find_objection(result, best, incumbent, pair, config, bool(history.logged))
    if live and not result.promoted and (recent := comparer.get_predictions(live)):
        used = comparer.provenance[live.run_id].used
        corrupted = detect_feedback_drift(context, history, live, used, baseline, recent)
        objection = corrupted or objection
    result = _promote(context, result, best, live, objection, config)
    if result.refused is None and (text := promotion_gate.describe_fall(best.policy, incumbent)):
        context.caution(text, "fewer_cases_automated")
    return result


def _is_same_run(first: Run | None, second: Run | None) -> bool:
    return (first and first.run_id) == (second and second.run_id)


def _read_contender(
    db: Db, log: logs.Log, run: Run | None, live: Run | None, config: SelectConfig
) -> _Contender:
    """Read a head's figures without loading it. A correction has those of its original."""
    original = run and run_lookup.get_uncorrected_run(db, run)
    points = runs.read_checkpoints(db, original.run_id) if original else []
    parent = run_lookup.get_parent(db, original)
    info, step = (original.info, original.selected_step) if original else (RunInfo(), 0)
    gain = Estimate(**info.gain) if info.gain else None
    verdict = "unresolved" if gain is None else judge_gain(gain)
    name = run.name if run else run_lookup.START
    stored = SelectResult(
        head=name,
        run_id=run.run_id if run else None,
        selected_step=step,
        criterion=info.criterion,
        held_out=info.held_out,
        also_tuned=info.held_out,
        on_labels=original is not None and original.kind == RunKind.LABELS,
        against=parent.name if parent else run_lookup.START,
        gain=gain,
        verdict=verdict,
        decided_by=None if verdict == "unresolved" else "likelihood",
        false_right=info.false_right,
        false_wrong=info.false_wrong,
        promoted=run is not None and _is_same_run(run, live),
        checkpoints=[
            CheckpointSummary(p.step, p.criterion, p.loss, p.diagnostics, selected=p.step == step)
            for p in points
        ],
        candidates=[SelectionCandidate(name, step, info.criterion)],
        stacked=original is not None and is_stack(original),
    )
    policy, channels = policy_lookup.find_policy(db, log, config.policy, run), None
    if config.promote:
        channels = channel_validation.read_evidence(db, log, policy_lookup.parse_rules(policy), run)
    stored = replace(
        stored, needs_policy=run is not None and not policy_lookup.is_compatible(policy, run)
    )
    owner = policy_lookup.get_head_name(db, policy.run_id)
    return _Contender(run, original, stored, policy, owner, channels)


def _resolve_heads(context: Context, log: logs.Log, named: Sequence[Run | None]) -> list[HeadRef]:
    """Return each run's head, and the untrained head for None.

    If one of the runs reads media, the untrained head takes that run's profile, to read them too.
    """
    reader = next((run for run in named if run and any(map(run.info.head.get, MEDIA_KEYS))), None)
    if reader is not None:
        return [HeadRef(run or run_lookup.build_run_profile(reader)) for run in named]
    return [heads.resolve_head(context, log, run) for run in named]


def _rank(context: Context, comparer: HeadComparer, contenders: list[_Contender]) -> _Contender:
    """Return the best contender, with the ranking added to its figures."""
    log, rows = comparer.history.log, [c.stored.candidates[0] for c in contenders]
    if scores := comparer.score_heads(_resolve_heads(context, log, [c.run for c in contenders])):
        for i, score in enumerate(scores):
            accuracy = off_policy.estimate_accuracy(score.judged.replay, noise=score.judged.noise)
            rows[i] = replace(rows[i], criterion=score.criterion, accuracy=accuracy)
        order = _order_by_accuracy(scores, rows)
        for i in order[1:]:
            difference = compare_scores(scores[i], scores[order[0]])
            rows[i] = replace(rows[i], behind=difference.gain, verdict=difference.verdict)
        ranked_on = len(scores[0].judged)
    else:
        # The stored criteria can be compared only if every training held out the same rows.
        hashes = {c.original.info.held_out_sha256 if c.original else None for c in contenders}
        if len(hashes) > 1 or None in hashes:
            raise InputError(
                f"The log '{log.name}' has no outcome that none of these heads was trained on, so "
                "they can't be compared. Log more outcomes, or name fewer heads."
            )
        order = sorted(range(len(rows)), key=lambda i: -(rows[i].criterion or 0))
        ranked_on = contenders[0].stored.held_out
    best, ranking = contenders[order[0]], [rows[i] for i in order]
    return best._replace(stored=replace(best.stored, candidates=ranking, ranked_on=ranked_on))


def _order_by_accuracy(scores: list[HeadScores], rows: list[SelectionCandidate]) -> list[int]:
    """Order heads by estimated accuracy. Among heads that answer alike, the likelihood decides."""
    answers = [score.judged.replay.top.tobytes() for score in scores]
    alike = (rows[answers.index(each)].accuracy for each in answers)
    keys = [(x.value if x else 0, row.criterion or 0) for x, row in zip(alike, rows, strict=True)]
    return sorted(range(len(rows)), key=keys.__getitem__, reverse=True)


def _compare_with_incumbent(
    context: Context, comparer: HeadComparer, best: _Contender, incumbent: Incumbent
) -> tuple[SelectResult, list[HeadScores]]:
    """Judge the best head against what acts now. Also return its and the live head's scores."""
    live, history = incumbent.run, comparer.history
    result = replace(best.stored, against=live.name if live else run_lookup.START, gain=None)
    result = replace(result, verdict="unresolved", decided_by=None, held_out=0, also_tuned=0)
    if _is_same_run(best.run, live):
        return result, []
    refs, pair = _resolve_heads(context, history.log, (best.run, live)), list[HeadScores]()
    faces_logger = _faces_logger(comparer, best, incumbent)
    if live or incumbent.policy.run_id or not faces_logger:
        scores = zip(comparer.score_heads(refs), (best.policy, incumbent.policy), strict=False)
        pair = [_apply_prices(*each) for each in scores]
    if pair and (live or not faces_logger):
        result = _add_difference(result, compare_scores(*pair), pair[0])
    if not (pair and pair[0].judged.answered.any()) and best.run and LabelSource.from_run(best.run):
        split = labelled_splits.load_default_split(context, history.log, best.run, VALIDATION)
        if gap := comparer.compare_on_labels(refs, split):
            result = replace(_add_difference(result, gap), on_labels=True, also_tuned=gap.n)
    if faces_logger and (live is None or result.verdict == "better"):
        alone = [_apply_prices(x, best.policy) for x in comparer.score_heads(refs[:1])]
        difference = holdout_comparison.compare_with_logger(alone[0]) if alone else None
        if difference is None:
            result = replace(result, against=LOGGER, verdict="unresolved", decided_by=None)
            result = replace(result, gain=None, accuracy_gain=None)
        elif live is None or difference.verdict != "better":
            result = replace(_add_difference(result, difference, alone[0]), against=LOGGER)
    return result, pair


def _apply_prices(scores: HeadScores, policy: Policy) -> HeadScores:
    """Judge the options that the policy would take, which prices can make other than the top."""
    if not (rules := policy_lookup.parse_rules(policy)).prices:
        return scores
    pick = choose_by_price(rules, build_cases(scores.judged.predictions))
    return replace(scores, judged=scores.judged.judge_picks(pick))


def _faces_logger(comparer: HeadComparer, best: _Contender, incumbent: Incumbent) -> bool:
    """Whether going live would take cases from a person or another system.

    Once a head is live, that is so only for a head that would act with no limit, where the live
    policy defers cases or others have gone on acting. A simulated log's logger is its own head.
    """
    history, live = comparer.history, incumbent.run
    external = [row.seq for row in history.judgeable if holdout_comparison.is_external(row)]
    if history.log.simulated or not external or live is None:
        return bool(external) and not history.log.simulated
    if promotion_gate.get_shown_limit(best.policy):
        return False
    used = comparer.provenance[live.run_id].used
    acted_since = max(external) > max(used.trained | used.tuned, default=0)
    return acted_since or policy_lookup.parse_rules(incumbent.policy).max_risk is not None


def _add_difference(
    result: SelectResult, difference: PairedDifference, scores: HeadScores | None = None
) -> SelectResult:
    return replace(
        result,
        gain=difference.gain,
        accuracy_gain=difference.accuracy_gain,
        verdict=difference.verdict,
        decided_by=difference.decided_by,
        labels_wanted=difference.labels_wanted,
        criterion=scores.criterion if scores else result.criterion,
        held_out=difference.n,
        also_tuned=min(scores.also_tuned, difference.n) if scores else 0,
        on_labels=False,
    )


def _find_objection(
    result: SelectResult,
    best: _Contender,
    incumbent: Incumbent,
    pair: list[HeadScores],
    config: SelectConfig,
    has_rows: bool,
) -> str | None:
    """Return why the head shouldn't go live unless it is forced to, or None."""
    if result.promoted or result.verdict == "better":
        return None
    shown = "is shown to be worse" if result.verdict == "worse" else "isn't shown to be better"
    objection = f"it {shown} than {'the logger' if result.against == LOGGER else result.against}"
    if config.require:
        return objection
    if promotion_gate.get_shown_limit(best.policy) is not None:
        reason = promotion_gate.compare_policies(best.policy, incumbent, pair)
        return reason and f"{objection}, and {reason}"
    live = incumbent.run
    if live is None:
        # In an empty log nothing acts yet, so there is nothing to be better than.
        return objection if has_rows or result.verdict == "worse" else None
    # A recalibrated head gives the live head's answers, so it needs only the live head's limits.
    original = live.parent_id if live.kind == RunKind.CORRECT else live.run_id
    same_answers = best.original is not None and best.original.run_id == original
    return None if same_answers and incumbent.policy.run_id is None else objection


def _promote(
    context: Context,
    result: SelectResult,
    best: _Contender,
    live: Run | None,
    objection: str | None,
    config: SelectConfig,
) -> SelectResult:
    """Make the best head live, or return `result` with the reason for refusing to."""
    run, policy = best.run, best.policy
    if run is None or run.kind == RunKind.START:
        return replace(result, refused="no run beats the untrained head")
    if not policy_lookup.is_compatible(policy, run):
        refusal = (
            f"the {policy_lookup.describe_policy(policy)} belongs to {best.policy_owner}. "
            f"Run `decisiontool policy fit {run.name}`, and add --policy latest here; or add "
            "--policy 1, which has no rules"
        )
        return replace(result, refused=refusal)
    if objection and not config.force:
        return replace(result, refused=objection)
    assert best.channels is not None
    channel_validation.check_evidence(context, policy_lookup.parse_rules(policy), best.channels)
    reason = f"{config.reason} (forced, though {objection})".strip() if objection else config.reason
    version = promote_run(context, run, None if config.policy is None else policy, live, reason)
    if run.info.worse:
        text = "This correction fits held-out outcomes less well than its original does."
        context.caution(text, "worse_calibration")
    if objection and result.verdict == "worse":
        text = (
            f"The head is live, though {objection}. `decisiontool select --rollback` undoes this."
        )
        context.caution(text, "promoted_worse_head")
    return replace(result, promoted=True, policy=version)
