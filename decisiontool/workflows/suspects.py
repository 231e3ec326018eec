"""`log suspects`: the logged outcomes that are likeliest to be wrong."""

from dataclasses import dataclass

import numpy as np

from decisiontool import flips
from decisiontool.data import media
from decisiontool.errors import InputError
from decisiontool.schema.records import Content
from decisiontool.schema.structured import readable_state
from decisiontool.stats import noise
from decisiontool.stats.noise import Noise
from decisiontool.workflows import flipped, heads, naming, unseen
from decisiontool.workflows.context import Context, find_log, media_folder, note, reading
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.suspect_picks import SuspectPicks, suspect_picks


@dataclass(frozen=True)
class Suspect:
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
class Suspects:
    log: str
    head: str
    n: int
    false_right: float
    false_wrong: float
    noise: Noise | None
    suspects: list[Suspect]
    """Likeliest first."""


def suspects(
    context: Context,
    /,
    head: str | None = None,
    *,
    top: int = 20,
    flip_rate: flips.Given | None = None,
    picks: bool = False,
) -> Suspects | SuspectPicks:
    """List the logged outcomes that a head finds least likely. The log is not changed."""
    given = flips.from_flag(flip_rate)
    if top < 1:
        raise InputError(f"--top is {top}, but must be at least 1.")
    with reading(context) as db:
        log = find_log(db, context)
        run = naming.find(db, log, head or naming.default(db, log))
    if picks and given is not None:
        raise InputError("--flip-rate describes outcomes, so it doesn't go with --picks.")
    if picks:
        return suspect_picks(context, log, run, top)
    history = unseen.history(context, log, run)
    if not history.rows and run is not None and run.diagnostics.get("pending"):
        return suspect_picks(context, log, run, top)
    if not history.rows:
        raise InputError(f"The log {log.name} has no outcomes yet.")
    judge = run or heads.log_profile(context, log, None, {})
    heard = flipped.witnesses(context, history, history.rows, judge)
    if len(heard) > 1:
        note(
            context,
            f"{len(heard[-1]):,} rows trained this head, so the one that it started from judges "
            "them. Name a head from plain `train` to judge every row, and better.",
        )
    given = flipped.stated(context, run) if given is None else given
    found = flipped.estimated(heard) if given == flips.AUTO else Flips.at(given)
    chances, surprises = noise.chance_flipped([each.witness for each in heard], found.channel)
    rows = [
        each for part in heard for each in zip(part.rows, part.fields, part.logits, strict=True)
    ]
    order = (i for i in np.lexsort((-surprises, -chances)) if rows[i][0].correction is None)
    listed = []
    for place in list(order)[:top]:
        row, field, logits = rows[place]
        listed.append(
            Suspect(
                *(row.id, row.question, row.label or None),
                state=media.with_paths(readable_state(row.state), media_folder(context)),
                action=field.options[field.keys.index(row.action)].name,
                outcome=bool(row.outcome),
                answer=field.options[int(logits.argmax())].name,
                chance_flipped=float(chances[place]),
                surprise=float(surprises[place]),
            )
        )
    name = run.name if run else naming.START
    return Suspects(
        log.name, name, len(rows), **vars(found.channel), noise=found.noise, suspects=listed
    )
