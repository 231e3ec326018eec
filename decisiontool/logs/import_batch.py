"""A file's parsed rows as the store takes them, and how they compare with what a log has."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

from decisiontool.data.logfiles.log_parser import InteractionColumns
from decisiontool.data.logfiles.question_columns import ImportedQuestion
from decisiontool.data.table import InputTable
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.schema.records import Content, encode_json
from decisiontool.schema.stored_states import unpack_state
from decisiontool_store import counts, deletion, interactions, logs, outcomes
from decisiontool_store.content import StoredOption, StoredQuestion
from decisiontool_store.outcomes import OutcomeEvent
from decisiontool_store.sql import ROWS_PER_STATEMENT, ColumnBlock, Db, iter_blocks, transpose_rows

_STORED = ("question", "label", "asked", "action", "correction", "recommendation", "suggestion")


def _taken(column: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    if isinstance(positions, range):
        return list(column[positions.start : positions.stop])
    return [column[i] for i in positions]


class ImportBatch:
    def __init__(
        self, table: InputTable, parsed: InteractionColumns, catalogue: OptionCatalog
    ) -> None:
        self.table, self.parsed, self._catalogue = table, parsed, catalogue
        self.valid_rows: Sequence[int] = []
        self.duplicate_rows: set[int] = set()
        self.erased_rows: set[int] = set()
        """Those that a tombstone blocks."""
        self._taken: set[int] = set()
        """Repeats that say what was done about a deferred or a shadowed case."""
        self._stored = cache(self._store_form)
        self._asked = cache(self._store_question)

    def _store_question(self, ask: ImportedQuestion) -> StoredQuestion:
        return self._catalogue.encode_question(ask.name, ask.kind, ask.instructions, ask.options)

    def _store_form(self, form: Any) -> tuple[Any, ...]:
        """The values of _STORED, with options by id."""
        ask, label, *named = form
        asked = self._asked(ask)
        keys = dict(zip((option.name for option in ask.options), asked.option_ids, strict=True))
        if ask.kind == "independent":
            return (ask.name, keys[label], asked, *named)
        return (ask.name, "", asked, *(name and keys[name] for name in named))

    def _blocks(self, positions: Sequence[int], **sources: Sequence[Any]) -> Iterator[ColumnBlock]:
        """These rows of each of `sources`, beside their ids and their stored forms."""
        for start in range(0, len(positions), ROWS_PER_STATEMENT):
            part = positions[start : start + ROWS_PER_STATEMENT]
            forms = list(map(self._stored, _taken(self.parsed.form, part)))
            own = {name: _taken(column, part) for name, column in sources.items()}
            yield {"id": _taken(self.parsed.id, part), **transpose_rows(forms, _STORED), **own}

    def iter_interactions(self) -> Iterator[ColumnBlock]:
        p = self.parsed
        names = ("state", "propensity", "route", "weight", "time", "subject", "meta")
        sources = {name: getattr(p, name) for name in names}
        for block in self._blocks(self.valid_rows, group_id=p.group, **sources):
            del block["correction"]
            yield block

    def iter_outcomes(self) -> Iterator[ColumnBlock]:
        p = self.parsed
        sources: dict[str, Any] = {"outcome": p.outcome, "event_time": p.outcome_time}
        every = range(len(self.table))
        for block in self._blocks(self.valid_rows, inferred=p.inferred, position=every, **sources):
            block["judged"], block["status"] = (
                block["action"],
                [outcomes.MATCHED] * len(block["id"]),
            )
            pairs = zip(block["position"], block["judged"], strict=True)
            block["action"] = [action if i in self._taken else None for i, action in pairs]
            yield {name: block[name] for name in OutcomeEvent._fields}
        alone = sorted(self.table.outcome_only - self.table.problems.keys())
        events = (
            OutcomeEvent(p.id[i], "", "", p.outcome[i], event_time=p.outcome_time[i]) for i in alone
        )
        yield from iter_blocks(events, OutcomeEvent._fields)

    def iter_corrected_duplicates(self) -> Iterator[ColumnBlock]:
        forms = self.parsed.form
        return self._blocks(
            [i for i in sorted(self.duplicate_rows) if (f := forms[i]) and f.correction]
        )

    def iter_annotated_duplicates(self) -> Iterator[ColumnBlock]:
        p = self.parsed
        own = [i for i in sorted(self.duplicate_rows) if p.subject[i] or p.group[i] or p.meta[i]]
        return self._blocks(own, subject=p.subject, group_id=p.group, meta=p.meta)

    def iter_option_descriptions(
        self, given: Mapping[str, Content | None]
    ) -> Iterator[StoredOption]:
        asks = {
            form.question
            for form in set(self.parsed.form)
            if form and form.question.kind == "choice"
        }
        for question in {ask.name for ask in asks}:
            for name, description in given.items():
                if description is not None:
                    key = self._catalogue.resolve_id(question, name)
                    yield StoredOption(question, key, name, encode_json(description))

    def deduplicate(self, db: Db, log: logs.Log | None, append: bool) -> int:
        """Reject rows that contradict others of their id. Find the repeats; give the log's size."""
        size = counts.count_rows(db, log.log_id) if log else 0
        p = self.parsed
        self.erased_rows = deletion.find_tombstoned_rows(
            db, log.log_id if log else 0, p.id, p.subject, p.time
        )
        self.erased_rows -= self.table.problems.keys()
        self._keep_valid(self.erased_rows if append else set())
        if append:
            self._rename(interactions.read_ids(db, log.log_id) if log else set())
            return size
        repeated, logged = self._repeats_in_file(), set[int]()
        if log is not None and size:
            found = interactions.find_duplicates(db, log.log_id, self.iter_interactions())
            for place, difference in found.items():
                logged.add(position := self.valid_rows[place])
                if difference == interactions.REPORTS_ACTION:
                    self._taken.add(position)
                elif difference is not None:
                    self._conflict(position, difference, "the log's row")
        # An erased row that the log still counts may yet get its outcome. It gets nothing else.
        self._keep_valid(barred := self.erased_rows - logged)
        self.duplicate_rows = (repeated | logged) - self.table.problems.keys() - barred
        return size

    def _keep_valid(self, barred: Collection[int] = ()) -> None:
        left_out = {*self.table.problems, *self.table.outcome_only, *barred}
        every = range(len(self.table))
        self.valid_rows = [i for i in every if i not in left_out] if left_out else every

    def _repeats_in_file(self) -> set[int]:
        p, repeated = self.parsed, set[int]()
        if len(set(p.id)) == len(p.id):
            return repeated
        times = Counter(p.id[i] for i in self.valid_rows)
        firsts: dict[tuple[str, str, str], int] = {}
        for i in (i for i in self.valid_rows if times[p.id[i]] > 1):
            question, label, _, action, *_ = self._stored(p.form[i])
            if (first := firsts.setdefault((p.id[i], question, label), i)) != i:
                repeated.add(i)
                other = f"row {self.table.row_numbers[first]}"
                if p.state[i] != p.state[first]:
                    self._conflict(i, "state", other)
                elif action != self._stored(p.form[first])[3]:
                    self._conflict(i, "action", other)
        self._keep_valid()
        return repeated

    def _conflict(self, position: int, field: str, other: str) -> None:
        record_id = self.parsed.id[position]
        has_fields = field == "state" and unpack_state(self.parsed.state[position])[1]
        self.table.reject(
            position,
            field,
            f"a conflict: {other} has the id {record_id!r} too, but another {field}"
            + (" or other fields" if has_fields else ""),
        )

    def _rename(self, taken: set[str]) -> None:
        """Give each repeat of an id a free one. The fields of one record go on sharing theirs."""
        ids = self.parsed.id
        own = {ids[i] for i in self.valid_rows}
        seen: Counter[tuple[str, ...]] = Counter()
        renamed: dict[tuple[str, int], str] = {}
        free: dict[str, Iterator[str]] = {}
        for i in self.valid_rows:
            key = (ids[i], *self._stored(self.parsed.form[i])[:2])
            seen[key] += 1
            if seen[key] > 1 or ids[i] in taken:
                if (ids[i], seen[key]) not in renamed:
                    names = free.setdefault(ids[i], map(f"{ids[i]}~".__add__, map(str, count(2))))
                    renamed[ids[i], seen[key]] = next(
                        name for name in names if name not in taken and name not in own
                    )
                ids[i] = renamed[ids[i], seen[key]]
