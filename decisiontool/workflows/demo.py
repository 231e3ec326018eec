"""`demo`: the whole loop, ending on what the log's failures were worth."""

from dataclasses import dataclass

from decisiontool.data.sources import UnavailableError
from decisiontool.workflows import naming
from decisiontool.workflows.compare import Difference, compare
from decisiontool.workflows.context import Context, find_log, note, reading
from decisiontool.workflows.evaluate import evaluate
from decisiontool.workflows.results import Evaluated
from decisiontool.workflows.simulate import simulate
from decisiontool.workflows.train import train
from decisiontool_store import runs

_DATASET, _FALLBACK = "banking77", "support_sample"
_LEARNERS = ("positive-sft", "caps-brier")


@dataclass(frozen=True)
class Demo:
    log: str
    dataset: str
    model_written: bool
    """Whether the data is the bundled sample, whose figures show only that things work."""
    interactions: int
    failures: int
    evaluations: list[Evaluated]
    """The starting head, then the one trained on successes only, then the CAPS one."""
    accuracy: Difference
    """CAPS less successes only."""
    ece: Difference


def demo(
    context: Context, /, *, dataset: str | None = None, n: int = 5000, profile: str | None = None
) -> Demo:
    """Simulate a log, learn from it with and without its failures, and compare the two."""
    try:
        made = simulate(context, dataset or _DATASET, n=n, profile=profile)
    except UnavailableError:
        if dataset is not None:
            raise
        note(context, "Banking77 didn't load, so this uses the bundled, model-written sample.")
        made = simulate(context, _FALLBACK, n=n, profile=profile)
    note(context, f"The log {made.log} has {made.right:,} successes and {made.wrong:,} failures.")
    within = Context(context.path, log=made.log, on_event=context.on_event, command=context.command)
    with reading(context) as db:
        earlier = {run.name for run in runs.every(db, find_log(db, within).log_id)}
    names = [f"demo-{learner}" for learner in _LEARNERS]
    for learner, name in zip(_LEARNERS, names, strict=True):
        if name not in earlier:
            train(within, learner=learner, name=name)
    evaluated = [evaluate(within, name) for name in (naming.START, *names)]
    gaps = compare(within, names[1], names[0], split=evaluated[0].split).metrics
    return Demo(
        log=made.log,
        dataset=made.settings["dataset"],
        model_written=made.settings["dataset"] == _FALLBACK,
        interactions=made.interactions,
        failures=made.wrong,
        evaluations=evaluated,
        accuracy=gaps["accuracy"],
        ece=gaps["ece"],
    )
