"""`select --promote` and `--rollback`: which head is live."""

from dataclasses import dataclass
from typing import Literal

from decisiontool import provenance
from decisiontool.errors import InputError
from decisiontool.workflows import naming
from decisiontool.workflows.context import Context, find_log, reading, writing
from decisiontool.workflows.folders import verified_folder
from decisiontool_store import promotions, runs


@dataclass(frozen=True)
class RolledBack:
    """It has the keys that scripts read from any `select`."""

    head: str
    """The one that is live now."""
    selected_step: int
    promoted: bool
    """False once the untrained head is live again."""
    previous: str
    log: str
    verdict: Literal["unresolved"] = "unresolved"
    """A rollback compares nothing."""


def make_live(context: Context, run: runs.Run, replacing: runs.Run | None, reason: str) -> None:
    """`replacing` is the live head that it was judged against."""
    verified_folder(context, run)
    with writing(context) as db:
        log = find_log(db, context)
        naming.find(db, log, run.run_id)  # It may have been removed since it was chosen.
        live = promotions.live_id(db, log.log_id)
        if live not in (run.run_id, replacing and replacing.run_id):
            raise InputError(
                "Another head was promoted meanwhile. Run this again, to compare them."
            )
        if live != run.run_id:
            promotions.add(db, log.log_id, run.run_id, provenance.user(), reason)


def rollback(context: Context, /, *, reason: str = "") -> RolledBack:
    """Undo the last promotion that still stands. Heads that were removed since are passed over."""
    with reading(context) as db:
        find_log(db, context)
    with writing(context) as db:
        log = find_log(db, context)
        standing = promotions.standing(db, log.log_id)
        if not standing:
            raise InputError(
                f"No head is promoted in the log {log.name}, so there is nothing to undo."
            )
        known = {run.run_id: run for run in runs.every(db)}
        *before, undone = (each for each in standing if each.run_id in known)
        number, run_id = before[-1] if before else (0, None)
        promotions.add(db, log.log_id, run_id, provenance.user(), reason, restores=number)
        live = known.get(run_id or "")
        step = naming.uncorrected(db, live).selected_step if live else 0
    return RolledBack(
        head=live.name if live else naming.START,
        selected_step=step,
        promoted=live is not None,
        previous=known[undone.run_id or ""].name,
        log=log.name,
    )
