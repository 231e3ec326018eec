"""The rest of `demo`: seeds, sizes, flips, a live head and decisions. Nothing is made twice.

`demo`: the whole loop, ending on what the log's failures were worth.
"""

from dataclasses import dataclass

from decisiontool.context import Context, begin_read, find_log, note
from decisiontool.data.datasets import sampling
from decisiontool.data.datasets.locations import DatasetUnavailableError
from decisiontool.evaluation.comparison.paired_metrics import MetricDifference, compare_heads
from decisiontool.evaluation.evaluate import EvaluateConfig, evaluate, get_or_evaluate
from decisiontool.evaluation.labelled.results import EvaluationResult
from decisiontool.events import Event, Progress
from decisiontool.experiments.simulation import UNLOGGED, SimulateConfig, SimulateResult, simulate
from decisiontool.labels import labelled_splits
from decisiontool.labels.labelled_data import DatasetSpec
from decisiontool.logs.outcome_import import log_outcomes
from decisiontool.policies.fit_targets import RiskTarget
from decisiontool.policies.fitting import PolicyFitConfig, fit_policy
from decisiontool.profiles import AUTO_LEARNER
from decisiontool.runs import run_lookup
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.schema.stored_states import unpack_state
from decisiontool.serving.decider import create_decider
from decisiontool.serving.pipeline import DecideConfig
from decisiontool.training.model_selection import SelectConfig, select
from decisiontool.training.recalibration import CorrectConfig, correct
from decisiontool.training.train import TrainConfig, ensure_trained
from decisiontool_store import gold
from decisiontool_store.serving import audit_chain, promotions

DEMO_LEARNERS = ("positive-sft", AUTO_LEARNER)

_MORE_SEEDS = (1, 2)
_SMALL_SHARE, _MIN_SMALL_ROWS = 0.2, 50
_FLIP, _MAX_RISK = 0.2, 0.02
_DECISIONS, _PENDING = 200, 20


def _train_once(
    context: Context, learner: str, name: str, n: int | None = None, seed: int | None = None
) -> str:
    return ensure_trained(context, TrainConfig(learner=learner, name=name, n=n, seed=seed)).name


def _judged(context: Context, name: str) -> None:
    with begin_read(context) as db:
        log = find_log(db, context)
        run = run_lookup.find_run(db, log, name)
    assert run is not None
    get_or_evaluate(context, log, run, labelled_splits.load_default_split(context, log, run, None))


def populate_dashboard(
    context: Context,
    made: SimulateResult,
    source: str,
    profile: str | None,
    baseline: str,
    best: str,
) -> None:
    """The best head is calibrated already, so the correction is shown on the baseline."""

    def only_progress(event: Event) -> None:
        if isinstance(event, Progress):
            context.on_event(event)

    quiet, logged = context.make_child(made.log, only_progress), made.settings["n"]
    note(context, "For the dashboard: two more seeds of each. --quick skips all from here on.")
    for seed in _MORE_SEEDS:
        for learner in DEMO_LEARNERS:
            _judged(
                quiet,
                _train_once(quiet, learner, f"demo-{learner}-s{seed}", n=logged, seed=seed),
            )
    if (small := int(logged * _SMALL_SHARE)) >= _MIN_SMALL_ROWS:
        note(context, f"One seed on {small:,} rows, and again with {_FLIP:.0%} of them flipped.")
        config = SimulateConfig(n=small, profile=profile, flip=_FLIP, switch=False)
        flipped = simulate(quiet.make_child(None), DatasetSpec(source), config)
        for own in (quiet, quiet.make_child(flipped.log)):
            for learner in DEMO_LEARNERS:
                _judged(own, _train_once(own, learner, f"demo-{learner}-n{small}", n=small))
    note(context, "A correction, a promotion, a policy and some decisions.")
    name = baseline + run_lookup.TEMPERATURE_SUFFIX
    correct(quiet, CorrectConfig(head=baseline, name=name, reuse=True))
    _judged(quiet, name)
    _deploy(quiet, best)


def _deploy(context: Context, head: str) -> None:
    """The policy stays a draft, so that the next head that the user trains can be promoted."""
    with begin_read(context) as db:
        log = find_log(db, context)
        if promotions.read_history(db, log.log_id) or audit_chain.read_last_link(db, log.log_id)[0]:
            return
        spare = gold.read(db, log.log_id, UNLOGGED)
        rows = sampling.sample_records(
            spare or gold.read(db, log.log_id, gold.LOGGED_SPLIT), _DECISIONS
        )
    select(context, [head], SelectConfig(promote=True, reason="The demo's best head"))
    reason = f"At most {_MAX_RISK:.0%} errors"
    data = DatasetSpec(split=UNLOGGED if spare else None)
    config = PolicyFitConfig(head=head, data=data, reason=reason)
    fitted = fit_policy(context, RiskTarget(_MAX_RISK), config)
    asked = [row for row in rows if row.question == DEFAULT_QUESTION] or rows
    replies = create_decider(context, DecideConfig(head, fitted.policy)).decide(
        {"id": f"demo-{i}", "state": state, "fields": fields, "options": list(row.asked.option_ids)}
        for i, row in enumerate(asked, 1)
        for state, fields in [unpack_state(row.state)]
    )
    answered = list(zip(replies, asked, strict=True))[: len(asked) - _PENDING]
    if told := [{"id": r["id"], "correction": row.answer} for r, row in answered if "answers" in r]:
        log_outcomes(context, told)


_DATASET, _FALLBACK = "banking77", "support_sample"


@dataclass(frozen=True)
class DemoResult:
    log: str
    current: bool
    """Whether it is the log that commands use by default."""
    dataset: str
    model_written: bool
    """Whether the data is the bundled sample, whose figures show only that things work."""
    interactions: int
    failures: int
    evaluations: list[EvaluationResult]
    """The starting head, then the one trained on successes only, then the default learner's."""
    accuracy: MetricDifference
    """The default learner's head less the one trained on successes only."""
    ece: MetricDifference


def demo(
    context: Context,
    /,
    *,
    dataset: str | None = None,
    n: int = 5000,
    profile: str | None = None,
    quick: bool = False,
) -> DemoResult:
    """Simulate a log, learn from it with and without its failures, and compare the two heads."""
    source, config = dataset or _DATASET, SimulateConfig(n=n, profile=profile)
    try:
        made = simulate(context, DatasetSpec(source), config)
    except DatasetUnavailableError:
        if dataset is not None:
            raise
        note(context, "Banking77 didn't load, so this uses the bundled, model-written sample.")
        source = _FALLBACK
        made = simulate(context, DatasetSpec(source), config)
    note(context, f"The log {made.log} has {made.right:,} successes and {made.wrong:,} failures.")
    within = context.make_child(made.log)
    names = [_train_once(within, learner, f"demo-{learner}") for learner in DEMO_LEARNERS]
    evaluated = [evaluate(within, EvaluateConfig(head=name)) for name in (run_lookup.START, *names)]
    gaps = compare_heads(within, names[1], names[0], split=evaluated[0].split).metrics
    if not quick:
        populate_dashboard(within, made, source, profile, *names)
    return DemoResult(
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
