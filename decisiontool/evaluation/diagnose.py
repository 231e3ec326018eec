"""`diagnose`: why a head's figures are what they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from decisiontool.context import Context, begin_read, find_log
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.evaluation.comparison import paired_metrics
from decisiontool.evaluation.evaluate import get_or_evaluate
from decisiontool.evaluation.labelled import results, stored_answers
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import LabelSource
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.training_stats import TrainingStats, compute_training_stats, is_stack
from decisiontool.stats import bootstrap, diagnostics
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.metrics import ENTROPY_SUFFIX, METRICS
from decisiontool.stats.proportions import Share, estimate_share
from decisiontool.stats.reward_gradients import GoldLogitShift
from decisiontool.stats.scores import MetricInputs
from decisiontool_store import gold, logs
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import Evaluation
from decisiontool_store.tracking.runs import Run

_COMPARED = ("accuracy", "ece", "nll")


@dataclass(frozen=True)
class ThresholdAccuracy:
    threshold: float
    kept: Share
    accuracy: Share
    """Of the answers that are kept."""


@dataclass(frozen=True)
class PairedChange:
    """One head less another, paired."""

    split: str
    n: int
    first: str
    second: str
    metrics: dict[str, paired_metrics.MetricDifference]


@dataclass(frozen=True)
class Diagnosis:
    head: str
    run_id: str
    split: str
    n: int
    stacked: bool
    """Whether the head is a stack from the learner `auto`, which has no steps to choose among."""
    training: TrainingStats | None
    flip_rate: float
    best_criterion: float
    """What no head can beat on outcomes that are flipped at that rate."""
    threshold: ThresholdAccuracy
    selective: dict[str, Estimate]
    """Ranked by confidence and by entropy."""
    noise: dict[str, Estimate]
    """Empty at a flip rate of 0."""
    by_kind: dict[str, Share]
    """Accuracy for each question type."""
    positions: list[diagnostics.PositionAccuracy]
    last_step: PairedChange | None
    """The last checkpoint less the selected one, where they differ and it is still there."""
    forgetting: list[PairedChange]
    """The run less the head that it started from, on that head's own data."""
    rewards: list[GoldLogitShift]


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
    with begin_read(context) as db:
        log = find_log(db, context)
        run = run_lookup.find_run_or_default(db, log, head)
        trained = run and run_lookup.get_uncorrected_run(db, run)
        parent = run_lookup.get_parent(db, trained)
        checkpoints = runs.read_checkpoints(db, trained.run_id) if trained else []
    context = context.make_child(log.name)
    rows = labelled_splits.load_default_split(context, log, run, split).sample(sample)
    before = _earlier(context, log, parent, [earlier] if isinstance(earlier, str) else earlier)
    run = heads.resolve_run(context, log, run)
    evaluation = get_or_evaluate(context, log, run, rows)
    with begin_read(context) as db:
        columns = evaluations.read_results(db, evaluation.evaluation_id)
        answers = evaluations.read_answers(db, evaluation.evaluation_id)
    scored, kinds = results.build_results(columns), np.asarray(columns["kind"])
    # These diagnostics are for one rate in both directions.
    simulated = log.settings.get("flip", 0.0)
    flip = flip_rate if flip_rate is not None else 0.0 if isinstance(simulated, list) else simulated

    last, forgetting = None, []
    if run.steps != run.selected_step and heads.has_last_checkpoint(context, run):
        last = _change(context, get_or_evaluate(context, log, run, rows, last=True), evaluation)
    for each in before:
        assert parent is not None
        pair = (get_or_evaluate(context, log, head, each.sample(sample)) for head in (run, parent))
        forgetting.append(_change(context, *pair))
    ranked = [
        name.removesuffix(ENTROPY_SUFFIX) for name in METRICS if name.endswith(ENTROPY_SUFFIX)
    ]
    return Diagnosis(
        head=evaluation.name,
        run_id=run.run_id,
        split=evaluation.split,
        n=evaluation.n,
        training=compute_training_stats(trained, checkpoints) if trained else None,
        stacked=trained is not None and is_stack(trained),
        flip_rate=flip,
        best_criterion=diagnostics.best_log_likelihood(flip),
        threshold=_at_threshold(scored, threshold),
        selective=bootstrap.estimate_metrics(
            scored, [n + by for n in ranked for by in ("", ENTROPY_SUFFIX)]
        ),
        noise=_noise(scored, flip) if 0 < flip < 0.5 else {},
        by_kind={
            kind: estimate_share(
                int(scored.correct[kinds == kind].sum()), int((kinds == kind).sum())
            )
            for kind in sorted(set(kinds))
        },
        positions=stored_answers.measure_position_bias(answers),
        last_step=last,
        forgetting=forgetting,
        rewards=stored_answers.simulate_reward_movements(context, [evaluation], run)
        if rewards
        else [],
    )


def _earlier(
    context: Context, log: logs.Log, parent: Run | None, names: Sequence[str]
) -> list[LabelledSplit]:
    """Splits of the data that the starting head learned from, if that isn't this log."""
    source = LabelSource.from_run(parent)
    if source is not None and (names or source.is_available):
        own = [labelled_splits.load_source_split(context, log, source, name) for name in names]
        return own or [labelled_splits.load_source_split(context, log, source, None)]
    with begin_read(context) as db:
        other = parent.log_id if parent and parent.log_id != log.log_id else None
        known = gold.count_by_split(db, other) if other else {}
        if not known and names:
            raise InputError("--earlier needs a run that started from a head of other data.")
        if not known or other is None:
            return []
        owner = next(each.name for each in logs.list_all(db) if each.log_id == other)
        for name in names:
            if name not in known:
                raise build_unknown_error("split", name, known)
        wanted = names or [name for name in known if name == labelled_splits.TEST]
        return [LabelledSplit(f"{owner}:{name}", gold.read(db, other, name)) for name in wanted]


def _change(context: Context, first: Evaluation, second: Evaluation) -> PairedChange:
    n, gaps = paired_metrics.compare_evaluations(context, [first], [second], _COMPARED)
    return PairedChange(first.split, n, first.name, second.name, gaps)


def _at_threshold(scored: MetricInputs, threshold: float) -> ThresholdAccuracy:
    kept = scored.confidence >= threshold
    count = int(kept.sum())
    return ThresholdAccuracy(
        threshold,
        estimate_share(count, len(kept)),
        estimate_share(int(scored.correct[kept].sum()), count),
    )


def _noise(scored: MetricInputs, flip: float) -> dict[str, Estimate]:
    names = ("ece", "backward_ece", "channel_ece", "mean_confidence", "channel_line")
    metrics = {name: diagnostics.find_metric(name, flip) for name in names}
    return {
        name: bootstrap.summarise(bootstrap.resample_metric(scored, metric))
        for name, metric in metrics.items()
        if metric is not None
    }
