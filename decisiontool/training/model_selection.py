"""Implements `select`, which compares runs on logged outcomes and can promote the best one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal, NamedTuple

from decisiontool import flip_spec
from decisiontool.context import Context, find_log
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison.holdout_comparison import HeadComparer, compare_scores
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.evaluation.off_policy import holdout
from decisiontool.logs import settling
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.promotion import promote_run
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.media import MEDIA_KEYS
from decisiontool.stats import off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import Verdict, judge_gain
from decisiontool.training.feedback_drift import detect_feedback_drift, read_baseline
from decisiontool_store import logs
from decisiontool_store.interactions import Interaction
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunInfo, RunKind, StoredCheckpoint


@dataclass(frozen=True, kw_only=True)
class CheckpointSummary(StoredCheckpoint):
    selected: bool


@dataclass(frozen=True)
class SelectionCandidate:
    head: str
    selected_step: int
    criterion: float | None
    accuracy: Estimate | None = None
    """The off-policy estimate, if several heads were compared on a log's outcomes."""
    behind: Estimate | None = None
    """This head's criterion minus the best head's, as a paired difference."""
    verdict: Verdict | None = None
    """The verdict on this head, compared with the best head."""


@dataclass(frozen=True)
class SelectResult:
    head: str
    run_id: str | None
    selected_step: int
    criterion: float | None
    """The mean held-out log-likelihood. Like `gain`, it is None if nothing was held out."""
    held_out: int
    """The number of rows that `gain` was measured on."""
    on_labels: bool
    """Whether the held-out rows were labels, as under `train --labels`, and not outcomes."""
    against: str
    """The baseline: the live head in a comparison or a promotion, and otherwise the parent."""
    gain: Estimate | None
    """The gain over `against`, in log-likelihood per row."""
    verdict: Verdict
    promoted: bool
    """Whether the head is the log's live head."""
    checkpoints: list[CheckpointSummary]
    candidates: list[SelectionCandidate]
    """The heads that were named, best first."""
    ranked_on: int = 0
    also_tuned: int = 0
    """How many of `held_out` were also used to tune or calibrate the head."""
    accuracy_gain: Estimate | None = None
    decided_by: Literal["accuracy", "likelihood"] | None = None
    false_right: float = 0.0
    """With `false_wrong`, the flip rates that the comparison allowed for."""
    false_wrong: float = 0.0
    refused: str | None = None
    """The reason why the head wasn't promoted."""
    policy: int | None = None
    """The policy version that the head is live under, after a promotion."""
    stacked: bool = False
    """Whether the head is a stack from the learner `auto`, which has only one checkpoint."""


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
    compares = config.promote or flip_rate is not None or scope is not None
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
        if config.require and live:
            baseline = read_baseline(db, history, live, comparer.provenance[live.run_id].used)
    if len(named) > 1:
        best = _rank(context, comparer, contenders)
    result = _compare_with_live(context, comparer, best, live)
    if comparer.noise_model is not None:
        result = replace(result, **asdict(comparer.noise_model.channel))
    if not config.promote:
        return result
    return _promote(context, comparer, result, best, live, baseline, config)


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
        order = sorted(range(len(rows)), key=lambda i: -scores[i].criterion)
        # A head that is shown to be more accurate goes first, however it is calibrated.
        for i in order[1:]:
            if compare_scores(scores[i], scores[order[0]]).verdict == "better":
                order.insert(0, order.pop(order.index(i)))
        noise = comparer.noise_model.noise if comparer.noise_model else None
        for i, score in enumerate(scores):
            accuracy = off_policy.estimate_accuracy(score.replay, noise=noise)
            rows[i] = replace(rows[i], criterion=score.criterion, accuracy=accuracy)
            if i != order[0]:
                difference = compare_scores(score, scores[order[0]])
                rows[i] = replace(rows[i], behind=difference.gain, verdict=difference.verdict)
        ranked_on = len(scores[0].replay)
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


def _compare_with_live(
    context: Context, comparer: HeadComparer, best: _Contender, live: Run | None
) -> SelectResult:
    result = replace(best.stored, against=live.name if live else run_lookup.START)
    if not _is_same_run(best.run, live):
        pair = _resolve_heads(context, comparer.history.log, (best.run, live))
        if scores := comparer.score_heads(pair):
            difference = compare_scores(*scores)
            return replace(
                result,
                gain=difference.gain,
                accuracy_gain=difference.accuracy_gain,
                verdict=difference.verdict,
                decided_by=difference.decided_by,
                criterion=scores[0].criterion,
                held_out=len(scores[0].replay),
                also_tuned=scores[0].also_tuned,
                on_labels=False,
            )
        if best.original and best.original.parent_id == (live and live.run_id):
            # Training compared the two heads, for instance on labels in a log with no outcomes.
            return best.stored
    return replace(
        result, verdict="unresolved", gain=None, decided_by=None, held_out=0, also_tuned=0
    )


def _promote(
    context: Context,
    comparer: HeadComparer,
    result: SelectResult,
    best: _Contender,
    live: Run | None,
    baseline: list[Interaction],
    config: SelectConfig,
) -> SelectResult:
    """Make the best head live, or return `result` with the reason for refusing to."""
    run, policy, history = best.run, best.policy, comparer.history
    if run is None or run.kind == RunKind.START:
        return replace(result, refused="no run beats the untrained head")
    if not policy_lookup.is_compatible(policy, run):
        refusal = (
            f"the {policy_lookup.describe_policy(policy)} belongs to {best.policy_owner}. "
            f"Run `decisiontool policy fit {run.name}`, and add --policy latest here; or add "
            "--policy 1, which has no rules"
        )
        return replace(result, refused=refusal)
    worse = f"it is shown to be worse than {result.against}" if result.verdict == "worse" else None
    if worse and not (config.force or result.promoted):
        return replace(result, refused=worse)
    if config.require and not result.promoted:
        if result.verdict != config.require:
            return replace(result, refused=f"it isn't shown to be better than {result.against}")
        if live and (recent := comparer.get_predictions(live)):
            used = comparer.provenance[live.run_id].used
            if drift := detect_feedback_drift(context, history, live, used, baseline, recent):
                return replace(result, refused=drift)
    assert best.channels is not None
    channel_validation.check_evidence(context, policy_lookup.parse_rules(policy), best.channels)
    reason = f"{config.reason} (forced, though {worse})".strip() if worse else config.reason
    version = promote_run(context, run, None if config.policy is None else policy, live, reason)
    if run.info.worse:
        text = "This correction fits held-out outcomes less well than its original does."
        context.caution(text, "worse_calibration")
    if worse:
        text = f"The head is live, though {worse}. `decisiontool select --rollback` undoes this."
        context.caution(text, "promoted_worse_head")
    return replace(result, promoted=True, policy=version)
