"""The rest of `demo`: seeds, sizes, flips, a live head and decisions. Nothing is made twice."""

from decisiontool.data import posing
from decisiontool.events import Event, Progress
from decisiontool.profiles import AUTO_LEARNER
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.schema.structured import unpack
from decisiontool.workflows import evaluate, naming, splits
from decisiontool.workflows.answering import DecideConfig
from decisiontool.workflows.context import Context, find_log, note, reading
from decisiontool.workflows.correct import CorrectConfig, correct
from decisiontool.workflows.decide import decider
from decisiontool.workflows.labels import DatasetSpec
from decisiontool.workflows.outcomes import log_outcomes
from decisiontool.workflows.policy_fit import PolicyFitConfig, fit_policy
from decisiontool.workflows.policy_targets import RiskTarget
from decisiontool.workflows.select import SelectConfig, select
from decisiontool.workflows.simulate import UNLOGGED, SimulateConfig, Simulated, simulate
from decisiontool.workflows.train import TrainConfig, train
from decisiontool_store import audit, gold, promotions, runs

LEARNERS = ("positive-sft", AUTO_LEARNER)

_MORE_SEEDS = (1, 2)
_SMALL_SHARE, _FEWEST = 0.2, 50
_FLIP, _MAX_RISK = 0.2, 0.02
_DECISIONS, _PENDING = 200, 20


def _has(context: Context, name: str) -> bool:
    with reading(context) as db:
        return any(run.name == name for run in runs.every(db, find_log(db, context).log_id))


def trained(
    context: Context, learner: str, name: str, n: int | None = None, seed: int | None = None
) -> str:
    if not _has(context, name):
        train(context, TrainConfig(learner=learner, name=name, n=n, seed=seed))
    return name


def _judged(context: Context, name: str) -> None:
    with reading(context) as db:
        log = find_log(db, context)
        run = naming.find(db, log, name)
    assert run is not None
    evaluate.evaluation_for(context, log, run, splits.own(context, log, run, None))


def fill(
    context: Context, made: Simulated, source: str, profile: str | None, baseline: str, best: str
) -> None:
    """The best head is calibrated already, so the correction is shown on the baseline."""

    def only_progress(event: Event) -> None:
        if isinstance(event, Progress):
            context.on_event(event)

    quiet, logged = context.derived(made.log, only_progress), made.settings["n"]
    note(context, "For the dashboard: two more seeds of each. --quick skips all from here on.")
    for seed in _MORE_SEEDS:
        for learner in LEARNERS:
            _judged(quiet, trained(quiet, learner, f"demo-{learner}-s{seed}", n=logged, seed=seed))
    if (small := int(logged * _SMALL_SHARE)) >= _FEWEST:
        note(context, f"One seed on {small:,} rows, and again with {_FLIP:.0%} of them flipped.")
        config = SimulateConfig(n=small, profile=profile, flip=_FLIP, switch=False)
        flipped = simulate(quiet.derived(None), DatasetSpec(source), config)
        for own in (quiet, quiet.derived(flipped.log)):
            for learner in LEARNERS:
                _judged(own, trained(own, learner, f"demo-{learner}-n{small}", n=small))
    note(context, "A correction, a promotion, a policy and some decisions.")
    if not _has(quiet, name := baseline + naming.CORRECTED):
        correct(quiet, CorrectConfig(head=baseline, name=name))
    _judged(quiet, name)
    _deploy(quiet, best)


def _deploy(context: Context, head: str) -> None:
    """The policy stays a draft, so that the next head that the user trains can be promoted."""
    with reading(context) as db:
        log = find_log(db, context)
        if promotions.history(db, log.log_id) or audit.last_link(db, log.log_id)[0]:
            return
        spare = gold.read(db, log.log_id, UNLOGGED)
        rows = posing.sample(spare or gold.read(db, log.log_id, gold.LOGGED), _DECISIONS)
    select(context, [head], SelectConfig(promote=True, reason="The demo's best head"))
    reason = f"At most {_MAX_RISK:.0%} errors"
    data = DatasetSpec(split=UNLOGGED if spare else None)
    config = PolicyFitConfig(head=head, data=data, reason=reason)
    fitted = fit_policy(context, RiskTarget(_MAX_RISK), config)
    asked = [row for row in rows if row.question == DEFAULT_QUESTION] or rows
    replies = decider(context, DecideConfig(head, fitted.policy)).decide(
        {"id": f"demo-{i}", "state": state, "fields": fields, "options": list(row.asked.option_ids)}
        for i, row in enumerate(asked, 1)
        for state, fields in [unpack(row.state)]
    )
    answered = list(zip(replies, asked, strict=True))[: len(asked) - _PENDING]
    if told := [{"id": r["id"], "correction": row.answer} for r, row in answered if "answers" in r]:
        log_outcomes(context, told)
