"""The rates at which a log's outcomes are flipped: as given, or as its own rows suggest."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from decisiontool import flips, profiles
from decisiontool.profiles import Profile
from decisiontool.stats import noise
from decisiontool.stats.noise import Noise
from decisiontool.stats.outcomes import CLEAN, Channel
from decisiontool.workflows import heads, naming, unseen
from decisiontool.workflows.context import Context, reading
from decisiontool.workflows.unseen import Exposure, History, Replayed
from decisiontool_store.interactions import Interaction
from decisiontool_store.runs import Run


@dataclass(frozen=True)
class Flips:
    channel: Channel
    noise: Noise | None = None
    """The estimate, where the rates weren't given."""

    @classmethod
    def at(cls, rates: flips.Given) -> "Flips":
        return cls(Channel(*flips.rates(rates)))


def stated(context: Context, run: Run | None) -> flips.Given:
    """The rates that were given when the head was made, or else `auto`."""
    if run is None:
        return flips.AUTO
    given: flips.Given | None = run.diagnostics.get("flip_rate")
    if run.kind == "correct" and given is not None:
        return given
    with reading(context) as db:
        trained = naming.uncorrected(db, run)
    given = trained.settings["train"].get("flip_rate") if trained.kind == "train" else None
    return given or flips.AUTO


def resolve(
    context: Context,
    given: flips.Given,
    history: History,
    head: Run | Profile,
    own: Replayed | None = None,
) -> Flips:
    """`own` is the head's answers to rows that it didn't train on, if they are at hand."""
    if given != flips.AUTO:
        return Flips.at(given)
    rows = [row for row in history.rows if (row.propensity or 1) < 1][-noise.ENOUGH_ROWS :]
    found = estimated(witnesses(context, history, rows, head, own))
    if found.channel.is_clean and isinstance(head, Run):
        return _found_in_training(context, head, rows) or found
    return found


def _found_in_training(context: Context, run: Run, rows: Sequence[Interaction]) -> Flips | None:
    """The flips that a stack's training detected, if these are mostly the rows that showed them.

    A second estimate can miss them, and would then treat a denoised head as overconfident.
    """
    with reading(context) as db:
        stored = naming.uncorrected(db, run).diagnostics.get("noise")
    if not stored or not stored["detected"]:
        return None
    folds = Exposure.of(context, run).folds
    if 2 * sum(row.seq in folds for row in rows) <= len(rows):
        return None
    found = TypeAdapter(Noise).validate_python(stored)
    return Flips(found.channel, found)


def estimated(heard: Sequence[Replayed]) -> Flips:
    if any(each.separate is not None for each in heard):
        return Flips(CLEAN)  # Where any option may fail by luck, a flip can't be told from that.
    found = noise.estimate([each.witness for each in heard if len(each)])
    return Flips(found.channel if found else CLEAN, found)


def witnesses(
    context: Context,
    history: History,
    rows: Sequence[Interaction],
    head: Run | Profile,
    own: Replayed | None = None,
) -> list[Replayed]:
    """The head answers the rows that it didn't train on, and its forebear the rest."""
    run = head if isinstance(head, Run) else None
    exposure, heard = Exposure.of(context, run), []
    if new := exposure.unseen(rows):
        seqs = {row.seq for row in new}
        if own is None or not seqs <= {row.seq for row in own.rows}:
            model = heads.load_or_start(context, head, log=history.log)
            own = unseen.replay(model, history.catalogue, new, exposure)
        heard.append(own.only(seqs))
    if run is not None and (rest := [row for row in rows if row.seq in exposure.trained]):
        heard += witnesses(context, history, rest, _forebear(context, run, rest))
    return heard


def _forebear(context: Context, run: Run, rows: Sequence[Interaction]) -> Run | Profile:
    """The nearest head in the run's line that trained on none of the rows."""
    while run.parent_id is not None:
        with reading(context) as db:
            run = naming.by_id(db, run.parent_id)
        if len(Exposure.of(context, run).unseen(rows)) == len(rows):
            return run
    return profiles.build(run.profile, f"run {run.name}", run.settings, {})
