"""Builds the `letter` head's prompts: a state, and then each question up to its answer slot.

    Text: My card never came

    Question: Which option fits the text?
     A. billing
     B. cards
    Answer:

The answer slot is the token whose logits are read. A prompt is joined from pieces that are
tokenized separately. So the slot is always a question's last token, whatever the state contains,
and options can be reordered without being tokenized again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias

from decisiontool.errors import ModelError
from decisiontool_runtime.heads.option_text import format_choice_or_level, format_named_option
from decisiontool_runtime.schema.records import Field, Option, Record, as_text

TokenIds: TypeAlias = list[int]
LetterPosition: TypeAlias = Literal["before", "after"]

LETTERS = ascii_uppercase

_SLOT = "Answer:"
_DEFAULT_QUESTIONS = {
    "choice": "Which option fits the text?",
    "score": "Which level fits the text?",
    "noul": "Which is true of the text?",
    "independent": "Does this label fit the text?",
}


@dataclass(frozen=True)
class QuestionTokens:
    """The tokens of one field, in pieces that can be joined in any order of the options."""

    instructions: TokenIds
    options: list[TokenIds]
    ordered: bool
    """Whether the options' order has a meaning, as a score's does."""
    fixed: bool
    """Whether several of the records offer these options, and all in this order."""
    length: int
    """The number of tokens in the joined question, including its letters and slot."""


@dataclass(frozen=True)
class Prompt:
    state: TokenIds
    fields: list[QuestionTokens]

    @property
    def max_length(self) -> int:
        """The length that must fit the window. Questions don't attend to each other."""
        return len(self.state) + max(question.length for question in self.fields)

    @property
    def total_length(self) -> int:
        return len(self.state) + sum(question.length for question in self.fields)


class PromptBuilder:
    def __init__(self, tokenizer: Any, model_name: str, position: LetterPosition) -> None:
        self._tokenizer, self._position = tokenizer, position
        self.letters = _find_letter_tokens(tokenizer, model_name)
        (self._slot,) = self._tokenize([f"\n{_SLOT}"])
        self._newline = self._tokenize(["\n"])[0] if position == "before" else []
        adds_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self._start = [tokenizer.bos_token_id] if adds_bos else []

    def _tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
        # A user's "<|endoftext|>" must stay plain text, and not become the special token.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return list(encoded.input_ids)

    def build_prompts(self, records: Sequence[Record]) -> list[Prompt]:
        # Rows of a log share Field objects, so comparing by identity saves hashing every option.
        fields = {id(field): field for record in records for field in record.fields}
        texts = {key: self._format_lines(field) for key, field in fields.items()}
        distinct = list(dict.fromkeys(line for lines in texts.values() for line in lines))
        tokens = dict(zip(distinct, self._tokenize(distinct), strict=True))
        order_counts = Counter(field.keys for record in records for field in record.fields)
        orders_per_set = Counter(map(frozenset, order_counts))
        questions = {}
        for key, field in fields.items():
            question, *options = lines = [tokens[line] for line in texts[key]]
            overhead = len(self._slot) + len(options) * (len(self._newline) + 1)
            fixed = order_counts[field.keys] > 1 and orders_per_set[frozenset(field.keys)] == 1
            ordered, length = field.kind != "choice", overhead + sum(map(len, lines))
            questions[key] = QuestionTokens(question, options, ordered, fixed, length)
        states = self._tokenize([f"Text: {as_text(record.state)}" for record in records])
        return [
            Prompt(self._start + state, [questions[id(field)] for field in record.fields])
            for record, state in zip(records, states, strict=True)
        ]

    def _format_lines(self, field: Field) -> list[str]:
        """Return the question's line, and then a line for each option without its letter."""
        question = as_text(field.instructions) or _DEFAULT_QUESTIONS[field.kind]
        label = f" Label: {format_named_option(field.label)}" if field.label else ""
        template = ". {}" if self._position == "before" else "\n {}:"
        options = (template.format(_format_option(field, option)) for option in field.options)
        return [f"\n\nQuestion: {question}{label}", *options]

    def build_branch(self, question: QuestionTokens, order: Sequence[int]) -> TokenIds:
        """Join a question up to its slot, with option `order[i]` under the i-th letter."""
        tokens = list(question.instructions)
        for letter, option in zip(self.letters, order, strict=False):
            if self._position == "before":
                tokens += [*self._newline, letter, *question.options[option]]
            else:
                tokens += [*question.options[option], letter]
        return tokens + self._slot


def _format_option(field: Field, option: Option) -> str:
    if field.kind in ("choice", "score"):
        return format_choice_or_level(field, option)
    answer = "yes" if option.key == "true" else "no"
    return f"{answer}: {as_text(option.description)}" if option.description else answer


def _find_letter_tokens(tokenizer: Any, model_name: str) -> TokenIds:
    """Return the token that each letter would be after the answer slot."""
    texts = [_SLOT, *(f"{_SLOT} {letter}" for letter in LETTERS)]
    slot, *answered = tokenizer(texts, add_special_tokens=False).input_ids
    tokens: TokenIds = []
    for letter, ids in zip(LETTERS, answered, strict=True):
        if ids[:-1] != slot or ids[-1] in (*tokens, tokenizer.unk_token_id):
            raise ModelError(
                f"The tokenizer of {model_name} has no single token for ' {letter}', so the letter "
                "head can't read an answer from it. Choose another head.backbone."
            )
        tokens.append(ids[-1])
    return tokens
