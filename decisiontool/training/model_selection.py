"""`select`: the choice among checkpoints, and among runs, from logged outcomes alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, caution, find_log
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison.holdout_comparison import HeadComparer, compare_scores
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.evaluation.off_policy import holdout
from decisiontool.logs.filters import ALL_ROWS, RowFilter
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.promotion import promote_run
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.runs.training_stats import is_stack
from decisiontool.schema.media import MEDIA_KEYS
from decisiontool.stats import off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import Verdict, judge_gain
from decisiontool.training import feedback_drift
from decisiontool_store import logs
from decisiontool_store.serving.policies import Policy
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.runs import Run, RunInfo, RunKind


@dataclass(frozen=True)
class CheckpointSummary:
    step: int
    criterion: float
    loss: float
    selected: bool
    diagnostics: dict[str, float]


@dataclass(frozen=True)
class SelectionCandidate:
    head: str
    selected_step: int
    criterion: float | None
    accuracy: Estimate | None = None
    """Estimated off-policy, where several were compared on a log's outcomes."""
    behind: Estimate | None = None
    """Its criterion less the best one's, paired."""
    verdict: Verdict | None = None
    """On it, against the best one."""


@dataclass(frozen=True)
class SelectResult:
    head: str
    run_id: str | None
    selected_step: int
    criterion: float | None
    """None, like `gain`, where no outcome has judged the head."""
    held_out: int
    """The rows behind `gain`."""
    on_labels: bool
    """Whether those were labels, as under `train --labels`, and not logged outcomes."""
    against: str
    """The live head if there is a choice or a promotion, and else the one that it started from."""
    gain: Estimate | None
    """In log-likelihood, a row."""
    verdict: Verdict
    promoted: bool
    """Whether it is the log's live head."""
    checkpoints: list[CheckpointSummary]
    candidates: list[SelectionCandidate]
    """Best first."""
    ranked_on: int = 0
    also_tuned: int = 0
    """How many of `held_out` were also used to tune or calibrate it."""
    accuracy_gain: Estimate | None = None
    decided_by: Literal["accuracy", "likelihood"] | None = None
    false_right: float = 0.0
    """The flip rates that the comparison allowed for."""
    false_wrong: float = 0.0
    refused: str | None = None
    """Why it wasn't promoted."""
    policy: int | None = None
    """The version that it is live under, after a promotion."""
    stacked: bool = False
    """Whether it is a stack from the learner `auto`, whose one checkpoint wasn't chosen."""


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


def select(context: Context, names: Sequence[str], config: SelectConfig) -> SelectResult:
    """Choose the best of the named heads, on rows that none of them trained on."""
    config.check()
    given = flip_spec.parse_flip_flag(config.flip_rate)
    policy = config.policy
    require = config.require
    with begin_read(context) as db:
        log = find_log(db, context)
        found = [run_lookup.find_run(db, log, name) for name in names or [run_lookup.LATEST]]
        live = run_lookup.find_run(db, log, run_lookup.LIVE)
        policy_lookup.find_policy(db, log, policy)
    named = list({run and run.run_id: run for run in found}.values())
    if len(named) == 1 and _is_untrained(named[0]):
        raise InputError(
            f"{names[0]} was never trained, so there is nothing to select. "
            "Name a run, or undo promotions with --rollback."
        )
    asked = config.rows.scope
    if len(named) == 1 and not config.promote and given is None and asked is None:
        return _as_stored(context, named[0], live)

    newest = max(filter(None, named), key=lambda run: run.created_at, default=None)
    court = HeadComparer(
        context, holdout.load_history(context, log, newest, asked), given, [*named, live]
    )
    best, candidates, ranked_on = _ranked(context, log, court, named)
    selection = _as_stored(context, best, live)
    if len(named) > 1:
        selection = replace(selection, candidates=candidates, ranked_on=ranked_on)
    selection = _against_live(context, log, court, selection, best, live)
    if court.noise_model is not None:
        selection = replace(selection, **vars(court.noise_model.channel))
    if not config.promote:
        return selection
    if best is None or _is_untrained(best):
        return replace(selection, refused="no run beats the untrained head")
    with begin_read(context) as db:
        under = policy_lookup.find_policy(db, log, policy, best)
        owner = policy_lookup.get_head_name(db, under.run_id)
        if policy is not None and len(named) == 1:
            policy_lookup.require_compatible(
                db, under, best, f"`policy fit {best.name}` makes one for it."
            )
    if not policy_lookup.is_compatible(under, best):
        why = (
            f"the {policy_lookup.describe_policy(under)} belongs to {owner}. Run `decisiontool policy fit "
            f"{best.name}`, and add --policy latest here; or add --policy 1, which has no rules"
        )
        return replace(selection, refused=why)
    if refused := None if selection.promoted else _refusal(selection, require, config.force):
        return replace(selection, refused=refused)
    heard = court.get_predictions(live) if require and live and not selection.promoted else None
    if (
        live
        and heard
        and (doubt := feedback_drift.detect_feedback_drift(context, court.history, live, heard))
    ):
        return replace(selection, refused=doubt)
    channel_validation.check_conditions(context, log, policy_lookup.parse_rules(under), best)
    return _promoted(
        context, selection, best, None if policy is None else under, live, config.reason
    )


def _is_untrained(run: Run | None) -> bool:
    return run is None or run.kind == RunKind.START


def _same(first: Run | None, second: Run | None) -> bool:
    return (first and first.run_id) == (second and second.run_id)


def _heads(context: Context, log: logs.Log, given: Sequence[Run | None]) -> list[HeadRef]:
    """Beside a head that reads media, the untrained head is that of its profile."""
    seeing = (run for run in given if run and any(map(run.info.head.get, MEDIA_KEYS)))
    if (other := next(seeing, None)) is not None:
        start = run_lookup.build_run_profile(other)
        return [HeadRef(run or start) for run in given]
    return [heads.resolve_head(context, log, run) for run in given]


def _as_stored(context: Context, run: Run | None, live: Run | None) -> SelectResult:
    """What training found, which needs no model. A correction shows the run that it corrects."""
    with begin_read(context) as db:
        source = run and run_lookup.get_uncorrected_run(db, run)
        points = runs.read_checkpoints(db, source.run_id) if source else []
        parent = run_lookup.get_parent(db, source)
    facts, step = (source.info, source.selected_step) if source else (RunInfo(), 0)
    gain = Estimate(**facts.gain) if facts.gain else None
    verdict = "unresolved" if gain is None else judge_gain(gain)
    name = run.name if run else run_lookup.START
    return SelectResult(
        head=name,
        run_id=run.run_id if run else None,
        selected_step=step,
        criterion=facts.criterion,
        held_out=facts.held_out,
        also_tuned=facts.held_out,
        on_labels=source is not None and source.kind == RunKind.LABELS,
        against=parent.name if parent else run_lookup.START,
        gain=gain,
        verdict=verdict,
        decided_by=None if verdict == "unresolved" else "likelihood",
        false_right=facts.false_right,
        false_wrong=facts.false_wrong,
        promoted=run is not None and _same(run, live),
        checkpoints=[CheckpointSummary(**vars(p), selected=p.step == step) for p in points],
        candidates=[SelectionCandidate(name, step, facts.criterion)],
        stacked=source is not None and is_stack(source),
    )


def _ranked(
    context: Context, log: logs.Log, court: HeadComparer, named: Sequence[Run | None]
) -> tuple[Run | None, list[SelectionCandidate], int]:
    """The best head, all of them in order, and how many rows ranked them."""
    if len(named) == 1:
        return named[0], [], 0
    stored = [_as_stored(context, run, None) for run in named]
    rows = [each.candidates[0] for each in stored]
    if heard := court.score_heads(_heads(context, log, named)):
        order = sorted(range(len(named)), key=lambda i: -heard[i].criterion)
        # A head that is shown to be more accurate goes first, however it is calibrated.
        for place in order[1:]:
            if compare_scores(heard[place], heard[order[0]]).verdict == "better":
                order.insert(0, order.pop(order.index(place)))
        noise = court.noise_model.noise if court.noise_model else None
        for place, each in enumerate(heard):
            accuracy = off_policy.estimate_accuracy(each.replay, noise=noise)
            rows[place] = replace(rows[place], criterion=each.criterion, accuracy=accuracy)
            if place != order[0]:
                result = compare_scores(each, heard[order[0]])
                rows[place] = replace(rows[place], behind=result.gain, verdict=result.verdict)
        return named[order[0]], [rows[place] for place in order], len(heard[0].replay)
    with begin_read(context) as db:
        sources = [run and run_lookup.get_uncorrected_run(db, run) for run in named]
    hashes = {run.info.held_out_sha256 if run else None for run in sources}
    if len(hashes) > 1 or None in hashes:
        raise InputError(
            f"The log {log.name} has no outcome that none of these heads was trained on, so they "
            "can't be compared. Log more outcomes, or name fewer heads."
        )
    order = sorted(range(len(named)), key=lambda i: -(rows[i].criterion or 0))
    return named[order[0]], [rows[place] for place in order], stored[0].held_out


def _against_live(
    context: Context,
    log: logs.Log,
    court: HeadComparer,
    selection: SelectResult,
    best: Run | None,
    live: Run | None,
) -> SelectResult:
    against = live.name if live else run_lookup.START
    heard = [] if _same(best, live) else court.score_heads(_heads(context, log, (best, live)))
    if heard:
        return replace(
            selection,
            **vars(compare_scores(*heard)),
            against=against,
            criterion=heard[0].criterion,
            held_out=len(heard[0].replay),
            also_tuned=heard[0].also_tuned,
            on_labels=False,
        )
    with begin_read(context) as db:
        began_from = best and run_lookup.get_uncorrected_run(db, best).parent_id
    if best and not _same(best, live) and began_from == (live and live.run_id):
        return selection  # Its training compared the two, as on labels in a log with no outcomes.
    nothing: dict[str, Any] = {"gain": None, "decided_by": None, "held_out": 0, "also_tuned": 0}
    return replace(selection, against=against, verdict="unresolved", **nothing)


def _refusal(selection: SelectResult, require: str | None, force: bool) -> str | None:
    if selection.verdict == "worse" and not force:
        return f"it is shown to be worse than {selection.against}"
    if require and selection.verdict != require:
        return f"it isn't shown to be better than {selection.against}"
    return None


def _promoted(
    context: Context,
    selection: SelectResult,
    best: Run,
    policy: Policy | None,
    live: Run | None,
    reason: str,
) -> SelectResult:
    worse = _refusal(selection, None, False)
    if worse:
        reason = f"{reason} (forced, though {worse})".strip()
    version = promote_run(context, best, policy, live, reason)
    if best.info.worse:
        caution(
            context,
            "This correction fits held-out outcomes less well than its original does.",
            "worse_calibration",
        )
    if worse:
        caution(
            context,
            f"Promoted, though {worse}. `decisiontool select --rollback` undoes it.",
            "promoted_worse_head",
        )
    return replace(selection, promoted=True, policy=version)
