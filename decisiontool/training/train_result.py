"""What `train` returns, read from the stored run."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from decisiontool.labels.labelled_data import LabelSource
from decisiontool.runs import run_lookup
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.verdicts import BaselineComparison
from decisiontool_store import logs
from decisiontool_store.tracking.runs import Run

_NOISE = TypeAdapter[FlipRateEstimate | None](FlipRateEstimate | None)
_BASELINE = TypeAdapter[BaselineComparison | None](BaselineComparison | None)


@dataclass(frozen=True)
class TrainResult:
    run: str
    """Its name."""
    run_id: str
    log: str
    labels: str | None
    """The data set, for a run that was trained on labels."""
    learner: str
    profile: str
    n: int
    """The interactions used, held-out ones included; or the labelled records trained on."""
    pending: int
    """How many of them have no outcome, and were learned from by their logged pick alone."""
    held_out: int
    seed: int
    steps: int
    selected_step: int
    criterion: float
    """The mean log-likelihood of the held-out outcomes, or labels, at the selected step."""
    start_criterion: float
    temperature: float | None
    calibration_status: str
    """`temperature` if one was fitted, and otherwise `uncalibrated`."""
    several_right: bool
    folds: int
    fold_steps: list[int]
    """The step that each member of an ensemble kept. `selected_step` is then their median."""
    false_right: float
    """The flip rates that it trained through."""
    false_wrong: float
    noise: FlipRateEstimate | None
    """Their estimate, under `flip_rate="auto"`."""
    baseline: BaselineComparison | None
    """From the learner `auto`, where the log has a success."""
    stack_weights: dict[str, float]
    """The weight that the learner `auto` gave each of its models."""
    tuned: bool
    """Whether the learner `auto` kept a fine-tuned encoder."""
    stacked: bool
    """Whether the run is a stack. It then has one step, and its temperature is 1."""
    counts: dict[str, int]
    """The learner's own. A weighted one has `clipped` out of `weights`."""
    auxiliary: list[str]
    """The data that trained its auxiliary channels."""
    labelled: bool
    """Whether `eval` has labels to judge it by."""
    device: str
    processes: int
    """More than 1 under `accelerate launch`."""
    seconds: float
    data_sha256: str | None
    weights_sha256: str


def summarize_run(log: logs.Log, run: Run, noise: FlipRateEstimate | None) -> TrainResult:
    facts, info, source = run.diagnostics, run.info, LabelSource.from_run(run)
    profile = run_lookup.build_run_profile(run)
    plan = (profile.with_label_settings() if source else profile).config.train
    return TrainResult(
        run=run.name,
        run_id=run.run_id,
        log=log.name,
        labels=source.data if source else None,
        learner=plan.learner,
        profile=run.profile,
        n=run.n,
        pending=info.pending,
        seed=plan.seed,
        steps=run.steps,
        selected_step=run.selected_step,
        **{key: facts[key] for key in ("held_out", "criterion", "start_criterion", "counts")},
        temperature=info.temperature,
        calibration_status="uncalibrated" if info.temperature is None else "temperature",
        several_right=plan.several_right,
        folds=plan.folds,
        fold_steps=facts.get("fold_steps", []),
        false_right=info.false_right,
        false_wrong=info.false_wrong,
        noise=noise or _NOISE.validate_python(info.noise),
        baseline=_BASELINE.validate_python(facts.get("baseline")),
        stack_weights=info.stack_weights,
        stacked=is_stack(run),
        tuned=facts.get("tuned", False),
        auxiliary=facts.get("auxiliary", []),
        labelled=log.simulated or source is not None,
        device=info.device,
        processes=info.processes,
        seconds=run.seconds,
        data_sha256=run.data_sha256,
        weights_sha256=run.weights_sha256,
    )
