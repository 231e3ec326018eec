"""What each imported row asked, and which of its options the row names."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

from decisiontool import limits
from decisiontool.data import cells
from decisiontool.data.columns import spellings
from decisiontool.data.table import Table
from decisiontool.errors import InputError
from decisiontool.schema.questions import question_of
from decisiontool.schema.records import DEFAULT_QUESTION, Content, Kind, Option
from decisiontool_store.names import YES_NO, MismatchError, among, fold


@dataclass(frozen=True, eq=False)
class Ask:
    """A question under its name. Rows that ask the same share one."""

    name: str
    kind: Kind
    instructions: Content | None
    options: tuple[Option, ...]
    explicit: bool
    """Whether the row itself gave it. Only then is it part of an id that we make."""

    @cached_property
    def identity(self) -> str:
        parts = [self.kind, self.instructions, [fold(option.name) for option in self.options]]
        return cells.json_of([self.name, *(parts if self.explicit else [])])


class Form(NamedTuple):
    """A row's question, with its label and options by name."""

    ask: Ask
    label: str
    action: str | None
    correction: str | None
    recommendation: str | None
    suggestion: str | None


class Known(Protocol):
    """What a log has already."""

    def ids(self, question: str) -> Sequence[str]: ...
    def aliases(self, question: str) -> Mapping[str, str]: ...


def _question(value: Any) -> Ask | str | None:
    """A full question, or only a question's name."""
    if not isinstance(value := cells.nested(value), dict):
        return cells.text_of(value)
    return _full_question(cells.json_of(value))


@lru_cache(maxsize=4096)
def _full_question(text: str) -> Ask:
    question = question_of(json.loads(text))
    return Ask("", question.type, question.instructions, tuple(question.options()), explicit=True)


def forms_of(table: Table, given: Mapping[str, Content | None], known: Known) -> list[Form | None]:
    """None where a row is bad.

    A row that lists no options is offered those `given`, or else all that are known or seen. A
    renamed option is given its id, so that the ids which we make for rows don't change with it.
    """
    columns = [
        table.parsed("question", _question),
        table.parsed("question_name", cells.text_of),
        table.parsed("options", cells.options_of),
        *(table.parsed(field, cells.text_of) for field in Form._fields[2:]),
        # In most files a column called label is something else, so it isn't checked until used.
        table.parsed("label", lambda value: value if isinstance(value, str | int) else None),
    ]
    counts = Counter(zip(*columns, strict=True))
    builder = _Builder(counts, given, known, table)
    forms: dict[tuple[Any, ...], Form | MismatchError] = {}
    for row in counts:
        try:
            forms[row] = builder.form(*row)
        except MismatchError as error:
            forms[row] = error
    found: list[Form | None] = []
    for position, row in enumerate(zip(*columns, strict=True)):
        form = forms[row]
        if isinstance(form, MismatchError) and position not in table.outcome_only:
            table.reject(position, form.field, str(form))
        found.append(None if isinstance(form, MismatchError) else form)
    return found


def _name_of(question: Ask | str | None, name: str | None) -> str:
    return name or (question if isinstance(question, str) else DEFAULT_QUESTION)


class _Builder:
    def __init__(
        self,
        counts: Counter[tuple[Any, ...]],
        given: Mapping[str, Content | None],
        known: Known,
        table: Table,
    ) -> None:
        offered: dict[str, Counter[str]] = {}
        implied: set[str] = set()
        for (question, name, options, action, correction, pick, *_), times in counts.items():
            if not isinstance(question, Ask):
                name = _name_of(question, name)
                named = [action, pick, None if cells.is_nothing(correction) else correction]
                seen = options or [each for each in named if not cells.is_no_name(each)]
                offered.setdefault(name, Counter()).update(dict.fromkeys(seen, times))
                if options is None:
                    implied.add(name)
        self._aliases = {name: known.aliases(name) for name in offered}
        self._spelt = {
            name: spellings(offered[name], [*given, *known.ids(name)]) | dict(self._aliases[name])
            for name in offered
        }
        self._asks: dict[tuple[Any, ...], Ask] = {}
        self._implied = {}
        for name in implied:
            spelt = self._spelt[name]
            names = list(dict.fromkeys(spelt[fold(each)] for each in given))
            self._implied[name] = names or sorted(
                {spelt[fold(each)] for each in [*known.ids(name), *offered[name]]}
            )
            if len(self._implied[name]) > limits.OPTIONS_PER_QUESTION:
                raise InputError(
                    f"{table.where('action')} names more than {limits.OPTIONS_PER_QUESTION:,} "
                    "options. If it is the wrong column, name another with --map action=COLUMN."
                )

    def _ask(self, question: Ask | str | None, name: str, offer: tuple[str, ...] | None) -> Ask:
        key = (question, name, offer)
        if key not in self._asks and isinstance(question, Ask):
            self._asks[key] = replace(question, name=name)
        elif key not in self._asks:
            spelt = self._spelt[name]
            names = [spelt[fold(each)] for each in offer] if offer else self._implied[name]
            options = tuple(Option(each, each) for each in dict.fromkeys(names))
            self._asks[key] = Ask(name, "choice", None, options, explicit=offer is not None)
        return self._asks[key]

    def form(
        self,
        question: Ask | str | None,
        name: str | None,
        offer: tuple[str, ...] | None,
        action: str | None,
        correction: str | None,
        recommendation: str | None,
        suggestion: str | None,
        label: str | int | None,
    ) -> Form:
        ask = self._ask(question, _name_of(question, name), offer)
        names: Sequence[str] = [option.name for option in ask.options]
        if ask.kind != "independent":
            label = ""
        elif label is None:
            raise MismatchError("question", "an independent question needs a `label` on each row")
        else:
            label, names = among(str(label).strip(), names, "label"), YES_NO

        def option(field: str, value: str | None) -> str | None:
            blank = cells.is_nothing(value) or cells.is_no_name(value)
            if value is None or (blank and fold(value) not in map(fold, names)):
                return None
            aliases = {} if isinstance(question, Ask) else self._aliases[ask.name]
            return among(aliases.get(fold(value), value), names, field)

        return Form(
            ask,
            label,
            option("action", action),
            option("correction", correction),
            option("recommendation", recommendation),
            option("suggestion", suggestion),
        )
