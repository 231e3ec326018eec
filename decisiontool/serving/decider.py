"""`decide`: answer requests with a head, and log each decision before it is given out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import BufferedIOBase
from typing import Any

from decisiontool import limits
from decisiontool.context import Context, translate_store_errors
from decisiontool.data import cells, option_lists
from decisiontool.data.logfiles import request_parser
from decisiontool.errors import InputError
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.schema.api import DecisionRequest
from decisiontool.schema.questions import Choice, build_choice
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.serving.pipeline import DecideConfig, DecisionPipeline, Reply
from decisiontool_store.errors import StoreError

_REQUESTS_PER_BATCH = 512
_DECISIONS_BETWEEN_FLUSHES = 5000


class Decider:
    """A loaded head that answers for one log. Make one with `Workspace.decider`."""

    def __init__(self, answerer: DecisionPipeline, options: Choice | None) -> None:
        self._answerer, self._given, self.log = answerer, options, answerer.log_name
        self._usual: tuple[OptionCatalog, Choice | None] | None = None

    def _logs_own(self) -> Choice | None:
        """The question for a request that names no options."""
        catalogue = self._answerer.live_model.catalog
        if self._usual is None or self._usual[0] is not catalogue:
            known = catalogue.list_active_names(DEFAULT_QUESTION)
            offerable = 0 < len(known) <= limits.OPTIONS_PER_QUESTION
            self._usual = catalogue, build_choice(known) if offerable else None
        return self._usual[1]

    @property
    def head(self) -> str:
        return self._answerer.live_model.name

    @property
    def policy(self) -> int:
        return self._answerer.live_model.policy.version

    def decide(self, batch: Iterable[Mapping[str, Any]]) -> list[Reply]:
        """One reply for each request, in order. A bad request's reply has `error` and no answers.

        When this returns, every decision in it is on disk.
        """
        values = list(batch)
        with translate_store_errors():
            return [
                reply
                for start in range(0, len(values), _REQUESTS_PER_BATCH)
                for reply in self._batch(values[start : start + _REQUESTS_PER_BATCH])
            ]

    def stream(self, lines: BufferedIOBase) -> Iterator[list[Reply]]:
        """Replies to JSON Lines, in batches of whatever has arrived. Errors carry their `line`."""
        for waiting in request_parser.read_line_batches(lines):
            for start in range(0, len(waiting), _REQUESTS_PER_BATCH):
                numbers, values = [], []
                for number, line in waiting[start : start + _REQUESTS_PER_BATCH]:
                    numbers.append(number)
                    try:
                        values.append(request_parser.parse_line(line))
                    except ValueError as error:
                        values.append(error)
                yield [
                    {"line": number, **reply} if "error" in reply else reply
                    for number, reply in zip(numbers, self.decide(values), strict=True)
                ]

    def _batch(self, values: Sequence[Any]) -> list[Reply]:
        answerer = self._answerer
        if answerer.decision_log is not None:
            with suppress(StoreError):  # They are safe where they are.
                answerer.decision_log.flush(_DECISIONS_BETWEEN_FLUSHES)
        answerer.refresh()
        own = self._logs_own()
        answered = answerer.answer([_request(value, self._given or own) for value in values], own)
        return [
            _refusal(value, str(reply)) if isinstance(reply, Exception) else reply
            for value, reply in zip(values, answered, strict=True)
        ]


def _request(value: Any, usual: Choice | None) -> DecisionRequest | ValueError:
    try:
        return (
            value if isinstance(value, ValueError) else request_parser.parse_request(value, usual)
        )
    except ValueError as error:
        return error


def _refusal(value: Any, why: str) -> Reply:
    record_id = None
    with suppress(ValueError):
        record_id = cells.parse_text(value.get("id")) if isinstance(value, Mapping) else None
    return {"id": record_id, "error": why[:1000]}


def create_decider(
    context: Context, config: DecideConfig, options: option_lists.OptionsInput | None = None
) -> Decider:
    """Load a head once. `options` are for requests that name none, and default to the log's."""
    usual = None if options is None else Choice(criteria=option_lists.read_options(options))
    return Decider(DecisionPipeline(context, config), usual)


def decide(decider: Decider, request: Mapping[str, Any]) -> Reply:
    """Answer one request, and raise `InputError` if it is refused."""
    (reply,) = decider.decide([request])
    if "error" in reply:
        raise InputError(f"Can't decide that: {reply['error']}.")
    return reply
