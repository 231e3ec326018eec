"""Counts a served request's tokens, to refuse it if it is too long and to choose its queue."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from decisiontool.errors import InputError
from decisiontool.serving.decision_log import PreparedRequest
from decisiontool_runtime.deciding.requests import RequestField
from decisiontool_runtime.heads.predictor import Predictor
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_runtime.schema.questions import Question
from decisiontool_runtime.schema.records import as_text

_TOKEN = re.compile(r"[A-Za-z]{1,8}|[0-9]{1,3}|[^\s_]")
_CHARACTERS_PER_TOKEN = 4
_MAX_REMEMBERED_QUESTIONS = 10_000
_REPEAT_DISCOUNT = 32
"""A head caches what it computes from a question, so a repeat costs about this much less."""
_OPTIONS_COUNTED_FIRST = 100
_PROMPT_TOKENS_PER_OPTION = 24


class TokenLimitError(InputError):
    """A request would keep the head busy for too long."""


class RequestSize(NamedTuple):
    """The size of a request in tokens, as estimated without a tokenizer."""

    state: int
    questions: int
    """The tokens of the options, descriptions and instructions. They count towards the limit."""
    question_work: int
    """The same tokens, with a discount for questions that the head has already answered."""
    question_keys: tuple[int, ...]


class SizeEstimator:
    """Estimates sizes, and remembers which questions were answered. Any thread may call it."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}
        self._answered: set[int] = set()

    def estimate(self, request: DecisionRequest) -> RequestSize:
        if len(self._tokens) > _MAX_REMEMBERED_QUESTIONS:
            self.clear()
        counts = {}
        for question in request.questions.values():
            key = hash(question.model_dump_json())
            if (tokens := self._tokens.get(key)) is None:
                tokens = self._tokens[key] = _count_question_tokens(question)
            counts[key] = tokens
        work = sum(n // _REPEAT_DISCOUNT if k in self._answered else n for k, n in counts.items())
        characters = len(as_text(request.state))
        characters += len(str(request.structured)) if request.structured else 0
        state = characters // _CHARACTERS_PER_TOKEN
        return RequestSize(state, sum(counts.values()), work, tuple(counts))

    def mark_answered(self, size: RequestSize) -> None:
        self._answered.update(size.question_keys)

    def clear(self) -> None:
        self._tokens.clear()
        self._answered.clear()


def _count_question_tokens(question: Question) -> int:
    """Count a token for each short word, short number and other character.

    `Predictor.fits` leaves options out for a head that encodes them apart from the state, and this
    count is the same for every head.
    """
    texts = [as_text(question.instructions)]
    texts += [f"{option.name} {as_text(option.description)}" for option in question.options()]
    return sum(len(_TOKEN.findall(text)) for text in texts)


def check_tokens(head_tokens: int, size: RequestSize, max_tokens: int | None) -> None:
    """Raise `TokenLimitError` if the head's tokens and the questions' tokens exceed the limit."""
    if max_tokens is None or head_tokens + size.questions <= max_tokens:
        return
    advice = (
        "Offer fewer options, or shorten their descriptions"
        if size.questions > head_tokens
        else "Some heads reread the state for each question and level, so ask fewer, or shorten "
        "the state"
    )
    raise TokenLimitError(
        f"the state, the questions and their options come to more than {max_tokens:,} tokens "
        f"(--max-tokens). {advice}"
    )


def check_first_fields(
    head: Predictor, prepared: PreparedRequest, size: RequestSize, max_tokens: int | None
) -> None:
    """Raise `TokenLimitError` if a part of the request's fields already exceeds the limit.

    The number of options counted doubles each time, so a huge request is refused before all of it
    is tokenized. The caller checks the whole request.
    """
    record = prepared.record
    if max_tokens is None or len(record.fields) == 1:
        return
    if _bound_tokens(prepared.fields) + size.questions <= max_tokens:
        return
    totals = list(accumulate(len(field.options) for field in record.fields))
    options = _OPTIONS_COUNTED_FIRST
    while (fields := bisect_left(totals, options) + 1) < len(totals):
        (fit,) = head.fits([replace(record, fields=record.fields[:fields])])
        check_tokens(fit.tokens, size, max_tokens)
        options = 2 * totals[fields - 1]


def _bound_tokens(fields: Sequence[RequestField]) -> int:
    """Return an upper bound on the tokens: one per byte, with the state reread for each option."""
    per_option, total = len(fields[0].state.encode()) + _PROMPT_TOKENS_PER_OPTION, 0
    for asked in {field.question: field.asked for field in fields}.values():
        total += len(asked.option_ids) * (per_option + len(asked.instructions.encode()))
        total += len("".join([asked.descriptions, *asked.option_ids]).encode())
    return total
