"""What each imported row asked, and which of its options the row names."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

from decisiontool import limits
from decisiontool.data import cells
from decisiontool.data.columns import choose_spellings
from decisiontool.data.table import InputTable
from decisiontool.errors import InputError
from decisiontool.schema.questions import parse_question
from decisiontool.schema.records import DEFAULT_QUESTION, Content, Kind, Option
from decisiontool_store.names import YES_NO, OptionMismatchError, match_name, normalise_name


@dataclass(frozen=True, eq=False)
class ImportedQuestion:
    """A question under its name. Rows that ask the same share one."""

    name: str
    kind: Kind
    instructions: Content | None
    options: tuple[Option, ...]
    explicit: bool
    """Whether the row itself gave it. Only then is it part of an id that we make."""

    @cached_property
    def identity(self) -> str:
        parts = [
            self.kind,
            self.instructions,
            [normalise_name(option.name) for option in self.options],
        ]
        return cells.to_json_text([self.name, *(parts if self.explicit else [])])


class RowQuestion(NamedTuple):
    """A row's question, with its label and options by name."""

    question: ImportedQuestion
    label: str
    action: str | None
    correction: str | None
    recommendation: str | None
    suggestion: str | None


class OptionLookup(Protocol):
    """What a log has already."""

    def list_option_ids(self, question: str) -> Sequence[str]: ...
    def get_aliases(self, question: str) -> Mapping[str, str]: ...


def _question(value: Any) -> ImportedQuestion | str | None:
    """A full question, or only a question's name."""
    if not isinstance(value := cells.parse_nested(value), dict):
        return cells.parse_text(value)
    return _full_question(cells.to_json_text(value))


@lru_cache(maxsize=4096)
def _full_question(text: str) -> ImportedQuestion:
    question = parse_question(json.loads(text))
    return ImportedQuestion(
        "", question.type, question.instructions, tuple(question.options()), explicit=True
    )


def parse_row_questions(
    table: InputTable, given: Mapping[str, Content | None], known: OptionLookup
) -> list[RowQuestion | None]:
    """None where a row is bad.

    A row that lists no options is offered those `given`, or else all that are known or seen. A
    renamed option is given its id, so that the ids which we make for rows don't change with it.
    """
    columns = [
        table.parse_field("question", _question),
        table.parse_field("question_name", cells.parse_text),
        table.parse_field("options", cells.parse_options),
        *(table.parse_field(field, cells.parse_text) for field in RowQuestion._fields[2:]),
        # In most files a column called label is something else, so it isn't checked until used.
        table.parse_field("label", lambda value: value if isinstance(value, str | int) else None),
    ]
    counts = Counter(zip(*columns, strict=True))
    builder = _RowQuestionBuilder(counts, given, known, table)
    forms: dict[tuple[Any, ...], RowQuestion | OptionMismatchError] = {}
    for row in counts:
        try:
            forms[row] = builder.form(*row)
        except OptionMismatchError as error:
            forms[row] = error
    found: list[RowQuestion | None] = []
    for position, row in enumerate(zip(*columns, strict=True)):
        form = forms[row]
        if isinstance(form, OptionMismatchError) and position not in table.outcome_only:
            table.reject(position, form.field, str(form))
        found.append(None if isinstance(form, OptionMismatchError) else form)
    return found


def _name_of(question: ImportedQuestion | str | None, name: str | None) -> str:
    return name or (question if isinstance(question, str) else DEFAULT_QUESTION)


class _RowQuestionBuilder:
    def __init__(
        self,
        counts: Counter[tuple[Any, ...]],
        given: Mapping[str, Content | None],
        known: OptionLookup,
        table: InputTable,
    ) -> None:
        offered: dict[str, Counter[str]] = {}
        implied: set[str] = set()
        for (question, name, options, action, correction, pick, *_), times in counts.items():
            if not isinstance(question, ImportedQuestion):
                name = _name_of(question, name)
                named = [action, pick, None if cells.is_missing(correction) else correction]
                seen = options or [each for each in named if not cells.is_missing_name(each)]
                offered.setdefault(name, Counter()).update(dict.fromkeys(seen, times))
                if options is None:
                    implied.add(name)
        self._aliases = {name: known.get_aliases(name) for name in offered}
        self._spelt = {
            name: choose_spellings(offered[name], [*given, *known.list_option_ids(name)])
            | dict(self._aliases[name])
            for name in offered
        }
        self._asks: dict[tuple[Any, ...], ImportedQuestion] = {}
        self._implied = {}
        for name in implied:
            spelt = self._spelt[name]
            names = list(dict.fromkeys(spelt[normalise_name(each)] for each in given))
            self._implied[name] = names or sorted(
                {
                    spelt[normalise_name(each)]
                    for each in [*known.list_option_ids(name), *offered[name]]
                }
            )
            if len(self._implied[name]) > limits.OPTIONS_PER_QUESTION:
                raise InputError(
                    f"{table.describe_column('action')} names more than {limits.OPTIONS_PER_QUESTION:,} "
                    "options. If it is the wrong column, name another with --map action=COLUMN."
                )

    def _ask(
        self, question: ImportedQuestion | str | None, name: str, offer: tuple[str, ...] | None
    ) -> ImportedQuestion:
        key = (question, name, offer)
        if key not in self._asks and isinstance(question, ImportedQuestion):
            self._asks[key] = replace(question, name=name)
        elif key not in self._asks:
            spelt = self._spelt[name]
            names = (
                [spelt[normalise_name(each)] for each in offer] if offer else self._implied[name]
            )
            options = tuple(Option(each, each) for each in dict.fromkeys(names))
            self._asks[key] = ImportedQuestion(
                name, "choice", None, options, explicit=offer is not None
            )
        return self._asks[key]

    def form(
        self,
        question: ImportedQuestion | str | None,
        name: str | None,
        offer: tuple[str, ...] | None,
        action: str | None,
        correction: str | None,
        recommendation: str | None,
        suggestion: str | None,
        label: str | int | None,
    ) -> RowQuestion:
        ask = self._ask(question, _name_of(question, name), offer)
        names: Sequence[str] = [option.name for option in ask.options]
        if ask.kind != "independent":
            label = ""
        elif label is None:
            raise OptionMismatchError(
                "question", "an independent question needs a `label` on each row"
            )
        else:
            label, names = match_name(str(label).strip(), names, "label"), YES_NO

        def option(field: str, value: str | None) -> str | None:
            blank = cells.is_missing(value) or cells.is_missing_name(value)
            if value is None or (blank and normalise_name(value) not in map(normalise_name, names)):
                return None
            aliases = {} if isinstance(question, ImportedQuestion) else self._aliases[ask.name]
            return match_name(aliases.get(normalise_name(value), value), names, field)

        return RowQuestion(
            ask,
            label,
            option("action", action),
            option("correction", correction),
            option("recommendation", recommendation),
            option("suggestion", suggestion),
        )
