"""`demo`: the whole loop, ending on what the log's failures were worth."""

from dataclasses import dataclass

from decisiontool.data.places import UnavailableError
from decisiontool.workflows import naming, showcase
from decisiontool.workflows.compare import Difference, compare
from decisiontool.workflows.context import Context, note
from decisiontool.workflows.evaluate import EvaluateConfig, evaluate
from decisiontool.workflows.labels import DatasetSpec
from decisiontool.workflows.results import Evaluated
from decisiontool.workflows.simulate import SimulateConfig, simulate

_DATASET, _FALLBACK = "banking77", "support_sample"


@dataclass(frozen=True)
class Demo:
    log: str
    current: bool
    """Whether it is the log that commands use by default."""
    dataset: str
    model_written: bool
    """Whether the data is the bundled sample, whose figures show only that things work."""
    interactions: int
    failures: int
    evaluations: list[Evaluated]
    """The starting head, then the one trained on successes only, then the default learner's."""
    accuracy: Difference
    """The default learner's head less the one trained on successes only."""
    ece: Difference


def demo(
    context: Context,
    /,
    *,
    dataset: str | None = None,
    n: int = 5000,
    profile: str | None = None,
    quick: bool = False,
) -> Demo:
    """Simulate a log, learn from it with and without its failures, and compare the two heads."""
    source, config = dataset or _DATASET, SimulateConfig(n=n, profile=profile)
    try:
        made = simulate(context, DatasetSpec(source), config)
    except UnavailableError:
        if dataset is not None:
            raise
        note(context, "Banking77 didn't load, so this uses the bundled, model-written sample.")
        source = _FALLBACK
        made = simulate(context, DatasetSpec(source), config)
    note(context, f"The log {made.log} has {made.right:,} successes and {made.wrong:,} failures.")
    within = context.derived(made.log)
    names = [showcase.trained(within, learner, f"demo-{learner}") for learner in showcase.LEARNERS]
    evaluated = [evaluate(within, EvaluateConfig(head=name)) for name in (naming.START, *names)]
    gaps = compare(within, names[1], names[0], split=evaluated[0].split).metrics
    if not quick:
        showcase.fill(within, made, source, profile, *names)
    return Demo(
        log=made.log,
        current=made.current,
        dataset=made.settings["dataset"],
        model_written=made.settings["dataset"] == _FALLBACK,
        interactions=made.interactions,
        failures=made.wrong,
        evaluations=evaluated,
        accuracy=gaps["accuracy"],
        ece=gaps["ece"],
    )
