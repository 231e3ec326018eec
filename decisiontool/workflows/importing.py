"""`log import`: a user's own interactions, all or nothing, and nothing twice."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from decisiontool.data import feedback_files, files, option_lists, rejects
from decisiontool.data.asking import Ask
from decisiontool.data.feedback_files import Dialect, Interactions, Source
from decisiontool.data.table import Table
from decisiontool.schema.records import DEFAULT_QUESTION, Content, encoded
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import (
    Context,
    caution,
    check_name,
    free_name,
    note,
    reading,
    writable_log,
    writing,
)
from decisiontool.workflows.logs import warn_if_one_sided
from decisiontool_store import content, counts, interactions, logs, outcomes
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.interactions import NewInteraction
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
    skip_invalid: bool = False,
    rejects_file: str | Path | None = None,
    append: bool = False,
    dry_run: bool = False,
    **dialect: Any,
) -> Imported:
    """Add a file's interactions, or those of an iterable of dicts, to the log.

    Rows that the log already has are counted as duplicates, though their outcomes are still taken;
    with `append` they are added again. `dialect` takes `format`, `columns`, `encoding`, `right`,
    `wrong`, `pending`, `pending_if`, `date_order` and `timezone`.
    """
    how = Dialect(**dialect)
    given = {} if options is None else option_lists.read(options)
    rejects.check(rejects_file, source, skip_invalid)
    with reading(context) as db:
        name = _destination(db, context, source)
        log = logs.named(db, name)
        catalogue = Catalogue.of(db, log.log_id if log else None)
    usual, required = feedback_files.INTERACTION_COLUMNS, ("state", "action")
    with feedback_files.opened(source, usual, required, how, context.on_event, list(given)) as file:
        table = file.table
        parsed = feedback_files.interactions_of(table, how, given, catalogue.names)
        table.release()
        batch = _Batch(table, parsed, catalogue)
        with reading(context) as db:
            size, repeated = batch.compare(db, log, append)
        if not skip_invalid or len(table.problems) == len(table):
            table.refuse_problems(_ADVICE if not skip_invalid else "Nothing was imported.")
        kept_in = None if dry_run else rejects.write(file, rejects_file, source)
    added, events = len(batch.valid) - repeated, None
    if not dry_run:
        with writing(context) as db:
            log = writable_log(db, name)
            if counts.size(db, log.log_id) != size:  # Another process wrote in the meantime.
                known = len(table.problems)
                batch.compare(db, log, append)
                if len(table.problems) > known:
                    table.refuse_problems("Nothing was imported. Run the command again.")
            added = interactions.append(db, log.log_id, batch.interactions(batch.valid))
            events = outcomes.append(db, log.log_id, batch.outcomes(), dated_on_receipt=False)
            content.describe_options(db, log.log_id, batch.described(given))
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


def _destination(db: Db, context: Context, source: Source) -> str:
    """The named log, or the current one. Real rows don't join a simulation unless told to."""
    if context.log is not None:
        check_name("log", context.log)
        return context.log
    if (current := logs.current(db)) is not None and not current.simulated:
        return current.name
    from_file = isinstance(source, str | Path) and str(source) != files.STREAM
    wanted = files.stem(Path(str(source))) if from_file else "imported"
    return free_name(wanted, [log.name for log in logs.every(db) if log.simulated])


class _Batch:
    """A file's parsed rows, as the store takes them."""

    def __init__(self, table: Table, parsed: Interactions, catalogue: Catalogue) -> None:
        self.table, self.parsed, self._catalogue = table, parsed, catalogue
        self.valid: Sequence[int] = []
        self._stored = cache(self._store_form)
        self._asked = cache(self._store_question)

    def _store_question(self, ask: Ask) -> StoredQuestion:
        return self._catalogue.stored(ask.name, ask.kind, ask.instructions, ask.options)

    def _store_form(self, form: Any) -> tuple[Any, ...]:
        """(question, label, asked, action, correction, recommendation), with options by id."""
        ask, label, *named = form
        asked = self._asked(ask)
        keys = dict(zip((option.name for option in ask.options), asked.option_ids, strict=True))
        if ask.kind == "independent":
            return (ask.name, keys[label], asked, *named)
        return (ask.name, "", asked, *(name and keys[name] for name in named))

    def interactions(self, positions: Sequence[int]) -> Iterator[NewInteraction]:
        p = self.parsed
        for i in positions:
            question, label, asked, action, _, recommendation = self._stored(p.form[i])
            yield NewInteraction(
                *(p.id[i], question, label, asked, p.state[i], action, p.propensity[i]),
                *(recommendation, p.route[i], None, p.weight[i], p.time[i]),
                *(p.group[i], p.subject[i], p.meta[i]),
            )

    def outcomes(self) -> Iterator[outcomes.Outcome]:
        p = self.parsed
        for i in self.valid:
            question, label, _, _, correction, _ = self._stored(p.form[i])
            when = p.outcome_time[i]
            yield outcomes.Outcome(p.id[i], question, label, p.outcome[i], correction, None, when)
        for i in sorted(self.table.outcome_only - self.table.problems.keys()):
            when = p.outcome_time[i]
            yield outcomes.Outcome(p.id[i], DEFAULT_QUESTION, "", p.outcome[i], event_time=when)

    def described(self, given: Mapping[str, Content | None]) -> Iterator[StoredOption]:
        asks = {form.ask for form in set(self.parsed.form) if form and form.ask.kind == "choice"}
        for question in {ask.name for ask in asks}:
            for name, description in given.items():
                if description is not None:
                    key = self._catalogue.key(question, name)
                    yield StoredOption(question, key, name, encoded(description))

    def compare(self, db: Db, log: logs.Log | None, append: bool) -> tuple[int, int]:
        """Reject rows that contradict others of their id. Give the log's size and the repeats."""
        size = counts.size(db, log.log_id) if log else 0
        self._keep_valid()
        if append:
            self._rename(interactions.ids(db, log.log_id) if log else set())
            return size, 0
        repeated = self._repeats_in_file()
        if log is not None and size:
            found = interactions.already_logged(db, log.log_id, self.interactions(self.valid))
            for place, difference in found.items():
                repeated.add(position := self.valid[place])
                if difference is not None:
                    self._conflict(position, difference, "the log's row")
        self._keep_valid()
        return size, len(repeated - self.table.problems.keys())

    def _keep_valid(self) -> None:
        left_out = self.table.problems.keys() | self.table.outcome_only
        every = range(len(self.table))
        self.valid = [i for i in every if i not in left_out] if left_out else every

    def _repeats_in_file(self) -> set[int]:
        p, repeated = self.parsed, set()
        times = Counter(p.id[i] for i in self.valid)
        firsts: dict[tuple[str, str, str], int] = {}
        for i in (i for i in self.valid if times[p.id[i]] > 1):
            question, label, _, action, *_ = self._stored(p.form[i])
            if (first := firsts.setdefault((p.id[i], question, label), i)) != i:
                repeated.add(i)
                other = f"row {self.table.numbers[first]}"
                if p.state[i] != p.state[first]:
                    self._conflict(i, "state", other)
                elif action != self._stored(p.form[first])[3]:
                    self._conflict(i, "action", other)
        self._keep_valid()
        return repeated

    def _conflict(self, position: int, field: str, other: str) -> None:
        record_id = self.parsed.id[position]
        self.table.reject(
            position,
            field,
            f"a conflict: {other} has the id {record_id!r} too, but another {field}",
        )

    def _rename(self, taken: set[str]) -> None:
        """Give each repeat of an id a free one. The fields of one record go on sharing theirs."""
        ids = self.parsed.id
        own = {ids[i] for i in self.valid}
        seen: Counter[tuple[str, ...]] = Counter()
        renamed: dict[tuple[str, int], str] = {}
        free: dict[str, Iterator[str]] = {}
        for i in self.valid:
            key = (ids[i], *self._stored(self.parsed.form[i])[:2])
            seen[key] += 1
            if seen[key] > 1 or ids[i] in taken:
                if (ids[i], seen[key]) not in renamed:
                    names = free.setdefault(ids[i], map(f"{ids[i]}~".__add__, map(str, count(2))))
                    renamed[ids[i], seen[key]] = next(
                        name for name in names if name not in taken and name not in own
                    )
                ids[i] = renamed[ids[i], seen[key]]


def _summary(context: Context, batch: _Batch, *, added: int, **known: Any) -> Imported:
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
    used = {column for columns in table.mapping.values() for column in columns}
    answered = weights[True] + weights[False]
    return Imported(
        mapping=table.mapping,
        ignored_columns=[column for column in table.header if column not in used],
        rows=len(table),
        added=added,
        duplicates=len(batch.valid) - added,
        invalid=len(table.problems),
        right=tally[True],
        wrong=tally[False],
        pending=tally[None],
        success_rate=weights[True] / answered if answered else None,
        options=len(options),
        problems=table.problem_lines(),
        **known,
    )


def _advise(context: Context, batch: _Batch, options: int) -> None:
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
    if len(sample) >= 100 and len(set(sample)) <= 8:
        caution(
            context,
            f"{table.where('state')} has only {len(set(sample))} different values. If it is a "
            "status and not the text, name the text with --map state=COLUMN.",
        )
