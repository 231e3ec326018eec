"""`log suspects --picks`: the logged picks that are likeliest to be wrong."""

from dataclasses import dataclass

import numpy as np

from decisiontool.data import media
from decisiontool.errors import InputError
from decisiontool.schema.records import Content
from decisiontool.schema.structured import readable_state
from decisiontool.stats.scores import chances
from decisiontool.workflows import feedback, heads, naming, scoping, unseen
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, media_folder, note, reading
from decisiontool.workflows.unseen import Exposure
from decisiontool_store import interactions, logs
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run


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
class SuspectPicks:
    log: str
    head: str
    n: int
    suspects: list[SuspectPick]
    """Likeliest first."""


def suspect_picks(context: Context, log: logs.Log, run: Run | None, top: int) -> SuspectPicks:
    """Give each pick to the head as a suggestion, and rank the picks by how far it doubts them."""
    with reading(context) as db:
        trained = run and naming.uncorrected(db, run)
    if run is None or trained is None or not trained.diagnostics.get("stack_weights"):
        raise InputError(
            "Only a head from the learner auto knows how far to trust the logger. Run "
            "`decisiontool train`, or name such a head."
        )
    scope, exposure = scoping.for_reading(context, log, None), Exposure.of(context, run)
    with reading(context) as db:
        catalogue, logged = Catalogue.of(db, log.log_id), interactions.read(db, log.log_id, scope)
    rows = _to_check(context, exposure.unseen(list(map(catalogue.current, logged))), catalogue)
    if not rows:
        raise InputError(f"The log {log.name} has no pick by a person or another system to check.")
    answered = unseen.replay(heads.load(context, run), catalogue, rows, exposure)
    pairs = list(zip(answered.rows, answered.fields, strict=True))
    others = chances(answered.logits)
    others[np.arange(len(pairs)), [field.keys.index(row.action) for row, field in pairs]] = 0
    wrong, calibrated = others.sum(axis=1), trained.diagnostics["pending"] < trained.n
    listed = []
    for place in np.argsort(-wrong, kind="stable")[:top]:
        row, field = pairs[place]
        listed.append(
            SuspectPick(
                id=row.id,
                question=row.question,
                label=row.label or None,
                state=media.with_paths(readable_state(row.state), media_folder(context)),
                action=field.options[field.keys.index(row.action)].name,
                outcome=row.outcome,
                answer=field.options[int(others[place].argmax())].name,
                chance_wrong=float(wrong[place]) if calibrated else None,
            )
        )
    return SuspectPicks(log.name, run.name, len(pairs), listed)


def _to_check(context: Context, rows: list[Interaction], catalogue: Catalogue) -> list[Interaction]:
    """The picks that nobody has checked, or all the picks if every one has an outcome."""
    picked = [
        row._replace(
            action=pick, suggestion=pick, outcome=row.outcome if pick == row.action else None
        )
        for row in rows
        if (pick := feedback.outside_pick(row)) in catalogue.field(row).keys
        and len(catalogue.field(row).keys) > 1
    ]
    unchecked = [r for r in picked if r.correction is None and (r.outcome is None or r.inferred)]
    if picked and not unchecked:
        note(context, "Every pick has an outcome, so this shows which the head would have doubted.")
    return unchecked or picked
