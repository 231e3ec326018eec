"""`diagnose`: why a head's figures are what they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.errors import InputError, unknown
from decisiontool.stats import bootstrap, diagnostics
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.metrics import BY_ENTROPY, METRICS
from decisiontool.stats.proportions import Share, share
from decisiontool.stats.rewards import Movement
from decisiontool.stats.scores import Results
from decisiontool.workflows import compare, heads, naming, results, splits, stored_answers
from decisiontool.workflows.context import Context, find_log, reading
from decisiontool.workflows.evaluate import evaluation_for
from decisiontool.workflows.labels import Labels
from decisiontool.workflows.splits import Labelled
from decisiontool.workflows.training_facts import TrainingFacts, facts_of, is_stack
from decisiontool_store import evaluations, gold, logs, runs
from decisiontool_store.evaluations import Evaluation
from decisiontool_store.runs import Run

_COMPARED = ("accuracy", "ece", "nll")


@dataclass(frozen=True)
class AtThreshold:
    threshold: float
    kept: Share
    accuracy: Share
    """Of the answers that are kept."""


@dataclass(frozen=True)
class Change:
    """One head less another, paired."""

    split: str
    n: int
    first: str
    second: str
    metrics: dict[str, compare.Difference]


@dataclass(frozen=True)
class Diagnosis:
    head: str
    run_id: str
    split: str
    n: int
    stacked: bool
    """Whether the head is a stack from the learner `auto`, which has no steps to choose among."""
    training: TrainingFacts | None
    flip_rate: float
    best_criterion: float
    """What no head can beat on outcomes that are flipped at that rate."""
    threshold: AtThreshold
    selective: dict[str, Estimate]
    """Ranked by confidence and by entropy."""
    noise: dict[str, Estimate]
    """Empty at a flip rate of 0."""
    by_kind: dict[str, Share]
    """Accuracy for each question type."""
    positions: list[diagnostics.Position]
    last_step: Change | None
    """The last checkpoint less the selected one, where they differ and it is still there."""
    forgetting: list[Change]
    """The run less the head that it started from, on that head's own data."""
    rewards: list[Movement]


def diagnose(
    context: Context,
    /,
    head: str | None = None,
    *,
    split: str | None = None,
    sample: int | None = None,
    threshold: float = 0.95,
    flip_rate: float | None = None,
    earlier: str | Sequence[str] = (),
    rewards: bool = False,
) -> Diagnosis:
    """Diagnose a head's training, running only the evaluations that aren't stored yet."""
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold}, but must be from 0 to 1.")
    if flip_rate is not None and not 0 <= flip_rate < 0.5:
        raise InputError(f"--flip-rate is {flip_rate}, but must be at least 0 and under 0.5.")
    with reading(context) as db:
        log = find_log(db, context)
        run = naming.find(db, log, head or naming.default(db, log))
        trained = run and naming.uncorrected(db, run)
        parent = naming.by_id(db, trained.parent_id) if trained and trained.parent_id else None
        training = facts_of(trained, runs.checkpoints(db, trained.run_id)) if trained else None
    context = context.derived(log.name)
    rows = splits.own(context, log, run, split).sample(sample)
    before = _earlier(context, log, parent, [earlier] if isinstance(earlier, str) else earlier)
    run = run or heads.start_run(context, log, heads.log_profile(context, log, None, {}))
    evaluation = evaluation_for(context, log, run, rows)
    with reading(context) as db:
        columns = evaluations.results(db, evaluation.evaluation_id)
    scored, kinds = results.results_of(columns), np.asarray(columns["kind"])
    # These diagnostics are for one rate in both directions.
    simulated = log.settings.get("flip", 0.0)
    flip = flip_rate if flip_rate is not None else 0.0 if isinstance(simulated, list) else simulated

    last, forgetting = None, []
    if run.steps != run.selected_step and heads.has_last_step(context, run):
        last = _change(context, evaluation_for(context, log, run, rows, last=True), evaluation)
    for each in before:
        assert parent is not None
        pair = (evaluation_for(context, log, head, each.sample(sample)) for head in (run, parent))
        forgetting.append(_change(context, *pair))
    ranked = [name.removesuffix(BY_ENTROPY) for name in METRICS if name.endswith(BY_ENTROPY)]
    return Diagnosis(
        head=evaluation.name,
        run_id=run.run_id,
        split=evaluation.split,
        n=evaluation.n,
        training=training,
        stacked=trained is not None and is_stack(trained),
        flip_rate=flip,
        best_criterion=diagnostics.best_criterion(flip),
        threshold=_at_threshold(scored, threshold),
        selective=bootstrap.estimates(scored, [n + by for n in ranked for by in ("", BY_ENTROPY)]),
        noise=_noise(scored, flip) if 0 < flip < 0.5 else {},
        by_kind={
            kind: share(int(scored.correct[kinds == kind].sum()), int((kinds == kind).sum()))
            for kind in sorted(set(kinds))
        },
        positions=stored_answers.positions(stored_answers.read(context, [evaluation])),
        last_step=last,
        forgetting=forgetting,
        rewards=stored_answers.reward_movements(context, [evaluation], run) if rewards else [],
    )


def _earlier(
    context: Context, log: logs.Log, parent: Run | None, names: Sequence[str]
) -> list[Labelled]:
    """Splits of the data that the starting head learned from, if that isn't this log."""
    source = Labels.of(parent)
    if source is not None and (names or source.is_at_hand):
        own = [splits.of_labels(context, log, source, name) for name in names]
        return own or [splits.of_labels(context, log, source, None)]
    with reading(context) as db:
        other = parent.log_id if parent and parent.log_id != log.log_id else None
        known = gold.splits(db, other) if other else {}
        if not known and names:
            raise InputError("--earlier needs a run that started from a head of other data.")
        if not known or other is None:
            return []
        owner = next(each.name for each in logs.every(db) if each.log_id == other)
        for name in names:
            if name not in known:
                raise unknown("split", name, known)
        wanted = names or [name for name in known if name == splits.TEST]
        return [Labelled(f"{owner}:{name}", gold.read(db, other, name)) for name in wanted]


def _change(context: Context, first: Evaluation, second: Evaluation) -> Change:
    ours, theirs = compare.paired(context, [first, second])
    gaps = compare.differences([ours], [theirs], _COMPARED)
    return Change(first.split, len(ours.record), first.name, second.name, gaps)


def _at_threshold(scored: Results, threshold: float) -> AtThreshold:
    kept = scored.confidence >= threshold
    count = int(kept.sum())
    return AtThreshold(
        threshold, share(count, len(kept)), share(int(scored.correct[kept].sum()), count)
    )


def _noise(scored: Results, flip: float) -> dict[str, Estimate]:
    names = ("ece", "backward_ece", "channel_ece", "mean_confidence", "channel_line")
    metrics = {name: diagnostics.metric_named(name, flip) for name in names}
    return {
        name: bootstrap.summarise(bootstrap.resampled(scored, metric))
        for name, metric in metrics.items()
        if metric is not None
    }
