"""`log import`: a user's own interactions, all or nothing, and nothing twice."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool.data import feedback_files, field_columns, media, option_lists, rejects
from decisiontool.data.feedback_files import Dialect, Source
from decisiontool.errors import listed
from decisiontool.workflows import eras, log_fields
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import (
    Context,
    caution,
    check_name,
    free_name,
    media_folder,
    note,
    reading,
    writable_log,
)
from decisiontool.workflows.import_batch import Batch
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool.workflows.outcomes import append_events, warn_if_outranked
from decisiontool_store import content, counts, interactions, logs, promotions
from decisiontool_store import options as stored_options
from decisiontool_store.connection import bulk_transaction
from decisiontool_store.names import fold
from decisiontool_store.sql import Db

_ADVICE = "Nothing was imported. Fix them, or add --skip-invalid to import the other rows."


@dataclass(frozen=True)
class Imported:
    log: str
    current: bool
    """Whether commands use that log by default."""
    dry_run: bool
    mapping: dict[str, list[str]]
    """The columns that filled each field."""
    ignored_columns: list[str]
    rows: int
    added: int
    duplicates: int
    invalid: int
    erased: int
    """Rows that were left out because they had been erased."""
    outcomes_added: int | None
    """New or revised outcomes, those of duplicates included. None on a dry run."""
    right: int
    """This and what follows describe the file's valid rows."""
    wrong: int
    pending: int
    success_rate: float | None
    options: int
    problems: list[str]
    """The first few."""
    rejects: str | None
    """The file that got the invalid rows."""


def import_log(
    context: Context,
    /,
    source: Source,
    *,
    options: option_lists.Given | None = None,
    fields: str | Sequence[str] = (),
    skip_invalid: bool = False,
    rejects_file: str | Path | None = None,
    append: bool = False,
    dry_run: bool = False,
    **dialect: Any,
) -> Imported:
    """Add the interactions of a file, or of an iterable of dicts, to the log."""
    with _without_cycle_collection():
        how, copies = Dialect(**dialect), media.Copies()
        given = {} if options is None else option_lists.read(options)
        rejects.check(rejects_file, source, skip_invalid)
        with reading(context) as db:
            name = _destination(db, context, source)
            log = logs.named(db, name)
            catalogue = Catalogue(known_before := content.options(db, log.log_id) if log else [])
        usual, required = feedback_files.INTERACTION_COLUMNS, ("state", "action")
        remembered = log_fields.of(log)
        declared = field_columns.declared(fields, remembered)
        with feedback_files.opened(
            source, usual, required, how, context.on_event, list(given), remembered, declared
        ) as file:
            table = file.table
            parsed = feedback_files.interactions_of(
                table, how, given, catalogue, copies, context.on_event
            )
            if how.pending_if and not feedback_files.still_open(table, how):
                caution(context, f"--pending-if matches no row of {table.where('status')}.")
            table.release()
            batch = Batch(table, parsed, catalogue)
            with reading(context) as db:
                size = batch.compare(db, log, append)
            if size and (added_fields := declared.keys() - remembered.keys()):
                _warn_of_new_fields(context, name, sorted(added_fields))
            if "fields" not in table.mapping:
                log_fields.warn_if_absent(context, table.origin, remembered, table.field_types)
            dates = eras.narrow(parsed, catalogue, batch.valid)
            if not skip_invalid or len(table.problems) == len(table):
                table.refuse_problems(_ADVICE if not skip_invalid else "Nothing was imported.")
            kept_in = None if dry_run else rejects.write(file, rejects_file, source)
        added, events = len(batch.valid) - len(batch.repeats), None
        if not dry_run:
            new = (parsed.state[i] for i in batch.valid if i not in batch.repeats)
            copies.write(media_folder(context), new if batch.erased or batch.repeats else None)
            with bulk_transaction(context.path) as db:
                log = writable_log(db, name)
                if counts.size(db, log.log_id) != size:  # Another process wrote in the meantime.
                    known = len(table.problems)
                    batch.compare(db, log, append)
                    if len(table.problems) > known:
                        table.refuse_problems("Nothing was imported. Run the command again.")
                added = interactions.append_columns(db, log.log_id, batch.interactions())
                interactions.widen(db, log.log_id, batch.corrected_repeats())
                interactions.fill_in(db, log.log_id, batch.annotated_repeats())
                events, outranked = append_events(
                    db, log.log_id, batch.outcomes(), dated_on_receipt=False
                )
                content.describe_options(db, log.log_id, batch.described(given))
                log_fields.remember(db, log, table.field_types)
                stored_options.date(db, log.log_id, dates)
                if content.options(db, log.log_id) != known_before:
                    promotions.announce(context.path)
            warn_if_outranked(context, outranked)
        for (question, key), time in dates.items():
            named = catalogue.name(question, key)
            note(context, f"{named} first appears on {time:%Y-%m-%d}, so no earlier row offers it.")
        with reading(context) as db:
            current = logs.current(db)
        return _summary(
            context,
            batch,
            log=name,
            current=current is None or current.name == name,
            dry_run=dry_run,
            added=added,
            outcomes_added=events,
            rejects=kept_in,
        )


def _warn_of_new_fields(context: Context, log: str, names: Sequence[str]) -> None:
    caution(
        context,
        f"The rows that the log {log} already has don't gain the fields {listed(names, 10)}. "
        "To import the same rows again with fields, name a new log with --log.",
    )


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Python would search a million live rows for garbage again and again, and find none."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _destination(db: Db, context: Context, source: Source) -> str:
    """The named log, or the current one. Real rows don't join a simulation unless told to."""
    if context.log is not None:
        check_name("log", context.log)
        return context.log
    if (current := logs.current(db)) is not None and not current.simulated:
        return current.name
    wanted = feedback_files.stem_of(source) or "imported"
    return free_name(wanted, [log.name for log in logs.every(db) if log.simulated])


def _summary(context: Context, batch: Batch, *, added: int, **known: Any) -> Imported:
    table, p = batch.table, batch.parsed
    tally: Counter[bool | None] = Counter()
    weights = {True: 0.0, False: 0.0, None: 0.0}
    corrections = 0
    for i in batch.valid:
        form, outcome = p.form[i], p.outcome[i]
        if form is not None and form.correction is not None:
            corrections += 1
            if form.action is None:
                continue
            outcome = form.action == form.correction
        tally[outcome] += 1
        weights[outcome] += p.weight[i]
    asks = {form.ask for form in {p.form[i] for i in batch.valid} if form}
    options = {(ask.name, option.name) for ask in asks for option in ask.options}
    _advise(context, batch, len(options))
    if not corrections:
        warn_if_one_sided(context, tally[True], tally[False])
    mapping = dict(table.mapping)
    if structured := set(map(fold, table.field_types)):
        own = [column for column in table.header if fold(column) in structured]
        mapping["fields"] = [*mapping.get("fields", ()), *own]
    used = {column for columns in mapping.values() for column in columns}
    answered = weights[True] + weights[False]
    return Imported(
        mapping=mapping,
        ignored_columns=[column for column in table.header if column not in used],
        rows=len(table),
        added=added,
        duplicates=len(batch.valid) - added,
        invalid=len(table.problems),
        erased=len(batch.erased),
        right=tally[True],
        wrong=tally[False],
        pending=tally[None],
        success_rate=weights[True] / answered if answered else None,
        options=len(options),
        problems=table.problem_lines(),
        **known,
    )


def _advise(context: Context, batch: Batch, options: int) -> None:
    table = batch.table
    if not table.mapping.keys() & {"outcome", "cost", "correction"}:
        note(
            context,
            "No column holds outcomes, so every row is pending. Name one with "
            "--map outcome=COLUMN, or send them later with `log outcome`.",
        )
    if options == 1:
        caution(context, "Only one option occurs, so nothing can be learned. Add --options.")
    sample = [batch.parsed.state[i] for i in batch.valid[:1000]]
    if "state" in table.mapping and len(sample) >= 100 and len(set(sample)) <= 8:
        caution(
            context,
            f"{table.where('state')} has only {len(set(sample))} different values. If it is a "
            "status and not the text, name the text with --map state=COLUMN.",
        )
