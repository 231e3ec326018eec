"""`log suspects --picks`: the logged picks that are likeliest to be wrong.

`log suspects`: the logged outcomes that are likeliest to be wrong.
"""

from dataclasses import dataclass

import numpy as np

from decisiontool import flip_spec
from decisiontool.context import Context, begin_read, find_log, get_media_folder, note
from decisiontool.data import media_files
from decisiontool.errors import InputError
from decisiontool.evaluation.off_policy import holdout, label_noise
from decisiontool.evaluation.off_policy.holdout import RowsUsed
from decisiontool.evaluation.off_policy.label_noise import NoiseModel
from decisiontool.logs import filters, training_rows
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema.records import Content
from decisiontool.schema.stored_states import unpack_inline
from decisiontool.stats import flip_estimation
from decisiontool.stats.flip_estimation import FlipRateEstimate
from decisiontool.stats.scores import to_probabilities
from decisiontool_store import interactions, logs
from decisiontool_store.interactions import Interaction
from decisiontool_store.tracking.runs import Run


@dataclass(frozen=True)
class SuspectPick:
    id: str
    question: str
    label: str | None
    state: Content
    action: str
    """The pick of the person or the system that decided."""
    outcome: bool | None
    answer: str
    """The likeliest other option, by a head that didn't train on this row."""
    chance_wrong: float | None
    """None where the log has no outcomes from which to learn how often its picks are wrong."""


@dataclass(frozen=True)
class SuspectPicksResult:
    log: str
    head: str
    n: int
    suspects: list[SuspectPick]
    """Likeliest first."""


def find_suspect_picks(
    context: Context, log: logs.Log, run: Run | None, top: int
) -> SuspectPicksResult:
    """Give each pick to the head as a suggestion, and rank the picks by how far it doubts them."""
    with begin_read(context) as db:
        trained = run and run_lookup.get_uncorrected_run(db, run)
    if run is None or trained is None or not trained.info.stack_weights:
        raise InputError(
            "Only a head from the learner auto knows how far to trust the logger. Run "
            "`decisiontool train`, or name such a head."
        )
    scope = filters.resolve_for_reading(context, log, None)
    with begin_read(context) as db:
        catalogue, exposure = OptionCatalog.load(db, log.log_id), RowsUsed.read(db, run)
        logged = interactions.read(db, log.log_id, scope)
    rows = _to_check(
        context, exposure.drop_trained(list(map(catalogue.remap_interaction, logged))), catalogue
    )
    if not rows:
        raise InputError(f"The log {log.name} has no pick by a person or another system to check.")
    answered = holdout.predict_holdout(
        heads.load_predictor(context, HeadRef(run)), catalogue, rows, exposure
    )
    pairs = list(zip(answered.rows, answered.fields, strict=True))
    others = to_probabilities(answered.logits)
    others[np.arange(len(pairs)), [field.keys.index(row.action) for row, field in pairs]] = 0
    wrong, calibrated = others.sum(axis=1), trained.info.pending < trained.n
    listed = []
    for place in np.argsort(-wrong, kind="stable")[:top]:
        row, field = pairs[place]
        listed.append(
            SuspectPick(
                id=row.id,
                question=row.question,
                label=row.label or None,
                state=media_files.expand_stored_paths(
                    unpack_inline(row.state), get_media_folder(context)
                ),
                action=field.options[field.keys.index(row.action)].name,
                outcome=row.outcome,
                answer=field.options[int(others[place].argmax())].name,
                chance_wrong=float(wrong[place]) if calibrated else None,
            )
        )
    return SuspectPicksResult(log.name, run.name, len(pairs), listed)


def _to_check(
    context: Context, rows: list[Interaction], catalogue: OptionCatalog
) -> list[Interaction]:
    """The picks that nobody has checked, or all the picks if every one has an outcome."""
    picked = [
        row._replace(
            action=pick, suggestion=pick, outcome=row.outcome if pick == row.action else None
        )
        for row in rows
        if (pick := training_rows.get_external_pick(row)) in catalogue.build_field(row).keys
        and len(catalogue.build_field(row).keys) > 1
    ]
    unchecked = [r for r in picked if r.correction is None and (r.outcome is None or r.inferred)]
    if picked and not unchecked:
        note(context, "Every pick has an outcome, so this shows which the head would have doubted.")
    return unchecked or picked


@dataclass(frozen=True)
class SuspectOutcome:
    id: str
    question: str
    label: str | None
    state: Content
    action: str
    outcome: bool
    answer: str
    """The top option of a head that didn't train on this row."""
    chance_flipped: float
    """0 for every row where no flips are known of."""
    surprise: float
    """How sure that head was of the opposite outcome."""


@dataclass(frozen=True)
class SuspectOutcomesResult:
    log: str
    head: str
    n: int
    false_right: float
    false_wrong: float
    noise: FlipRateEstimate | None
    suspects: list[SuspectOutcome]
    """Likeliest first."""


def find_suspects(
    context: Context,
    /,
    head: str | None = None,
    *,
    top: int = 20,
    flip_rate: flip_spec.FlipSpec | None = None,
    picks: bool = False,
) -> SuspectOutcomesResult | SuspectPicksResult:
    """List the logged outcomes that a head finds least likely. The log is not changed."""
    given = flip_spec.parse_flip_flag(flip_rate)
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")
    with begin_read(context) as db:
        log = find_log(db, context)
        run = run_lookup.find_run_or_default(db, log, head)
        rates = label_noise.resolve_rates(db, run, given)
    if picks and given is not None:
        raise InputError("--flip-rate describes outcomes, so it doesn't go with --picks.")
    if picks:
        return find_suspect_picks(context, log, run, top)
    history = holdout.load_history(context, log, run)
    if not history.rows and run is not None and run.info.pending:
        return find_suspect_picks(context, log, run, top)
    if not history.rows:
        raise InputError(f"The log {log.name} has no outcomes yet.")
    judge = heads.resolve_head(context, log, run)
    heard = label_noise.predict_out_of_sample(context, history, history.rows, judge)
    if len(heard) > 1:
        note(
            context,
            f"{len(heard[-1]):,} rows trained this head, so the one that it started from judges "
            "them. Name a head from plain `train` to judge every row, and better.",
        )
    auto = rates == flip_spec.AUTO
    found = label_noise.estimate_noise_model(heard) if auto else NoiseModel.from_rates(rates)
    chances, surprises = flip_estimation.flip_posterior(
        [each.noise_input for each in heard], found.channel
    )
    rows = [
        each for part in heard for each in zip(part.rows, part.fields, part.logits, strict=True)
    ]
    order = (i for i in np.lexsort((-surprises, -chances)) if rows[i][0].correction is None)
    listed = []
    for place in list(order)[:top]:
        row, field, logits = rows[place]
        listed.append(
            SuspectOutcome(
                *(row.id, row.question, row.label or None),
                state=media_files.expand_stored_paths(
                    unpack_inline(row.state), get_media_folder(context)
                ),
                action=field.options[field.keys.index(row.action)].name,
                outcome=bool(row.outcome),
                answer=field.options[int(logits.argmax())].name,
                chance_flipped=float(chances[place]),
                surprise=float(surprises[place]),
            )
        )
    name = run.name if run else run_lookup.START
    return SuspectOutcomesResult(
        log.name, name, len(rows), **vars(found.channel), noise=found.noise, suspects=listed
    )
