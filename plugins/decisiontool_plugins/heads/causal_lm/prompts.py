r"""Records as a causal language model reads them: a state, and then each question up to its slot.

    Text: My card never came

    Question: Which option fits the text?
     A. billing
     B. cards
    Answer:

A prompt is joined from pieces that are tokenised apart. So the slot is always a question's last
token, whatever a state contains, and options can change places without being tokenised again.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias

from decisiontool.errors import ModelError
from decisiontool.schema.records import Field, Option, Record, as_text
from decisiontool_plugins.heads.option_text import format_named_option

TokenIds: TypeAlias = list[int]
LetterPosition: TypeAlias = Literal["before", "after"]

LETTERS = ascii_uppercase

_SLOT = "Answer:"
_ASKED = {
    "choice": "Which option fits the text?",
    "score": "Which level fits the text?",
    "noul": "Which is true of the text?",
    "independent": "Does this label fit the text?",
}


@dataclass(frozen=True)
class QuestionTokens:
    """A field's tokens."""

    question: TokenIds
    options: list[TokenIds]
    ordered: bool
    """Whether the options' order has a meaning, as a scale's does."""
    fixed: bool
    """Whether several of the records offer these options, and all in this order."""
    length: int


@dataclass(frozen=True)
class Prompt:
    state: TokenIds
    fields: list[QuestionTokens]

    @property
    def max_length(self) -> int:
        """What must fit the window. No question sees another, so only one counts."""
        return len(self.state) + max(asked.length for asked in self.fields)

    @property
    def total_length(self) -> int:
        return len(self.state) + sum(asked.length for asked in self.fields)


class PromptBuilder:
    def __init__(self, tokenizer: Any, model_name: str, place: LetterPosition) -> None:
        self._tokenizer, self._place = tokenizer, place
        self.letters = _letter_tokens(tokenizer, model_name)
        (self._slot,) = self._tokenize([f"\n{_SLOT}"])
        self._newline = self._tokenize(["\n"])[0] if place == "before" else []
        begins = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self._start = [tokenizer.bos_token_id] if begins else []

    def _tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
        # A user's "<|endoftext|>" is text, and must not become the token.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return list(encoded.input_ids)

    def _each(self, texts: Iterable[str]) -> dict[str, TokenIds]:
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self._tokenize(distinct), strict=True))

    def build_prompts(self, records: Sequence[Record]) -> list[Prompt]:
        # Rows of a log share Field objects, so comparing by identity saves hashing every option.
        fields = {id(field): field for record in records for field in record.fields}
        texts = {
            key: [_question(field), *(self._line(field, option) for option in field.options)]
            for key, field in fields.items()
        }
        tokens = self._each(text for each in texts.values() for text in each)
        orders = Counter(field.keys for record in records for field in record.fields)
        menus = Counter(map(frozenset, orders))
        asked = {}
        for key, (question, *options) in texts.items():
            keys = fields[key].keys
            around = len(self._slot) + len(options) * (len(self._newline) + 1)
            asked[key] = QuestionTokens(
                tokens[question],
                [tokens[option] for option in options],
                ordered=fields[key].kind != "choice",
                fixed=orders[keys] > 1 and menus[frozenset(keys)] == 1,
                length=around + sum(len(tokens[text]) for text in texts[key]),
            )
        states = self._tokenize([f"Text: {as_text(record.state)}" for record in records])
        return [
            Prompt(self._start + state, [asked[id(field)] for field in record.fields])
            for record, state in zip(records, states, strict=True)
        ]

    def _line(self, field: Field, option: Option) -> str:
        if field.kind == "choice":
            text = format_named_option(option)
        elif field.kind == "score":
            text = as_text(option.description)
        else:
            side = "yes" if option.key == "true" else "no"
            text = f"{side}: {as_text(option.description)}" if option.description else side
        return f". {text}" if self._place == "before" else f"\n {text}:"

    def build_branch(self, asked: QuestionTokens, order: Sequence[int]) -> TokenIds:
        """A question up to its slot, with option `order[i]` under the i-th letter."""
        tokens = list(asked.question)
        for letter, option in zip(self.letters, order, strict=False):
            if self._place == "before":
                tokens += [*self._newline, letter, *asked.options[option]]
            else:
                tokens += [*asked.options[option], letter]
        return tokens + self._slot


def _question(field: Field) -> str:
    text = as_text(field.instructions) or _ASKED[field.kind]
    return f"\n\nQuestion: {text}" + (
        f" Label: {format_named_option(field.label)}" if field.label else ""
    )


def _letter_tokens(tokenizer: Any, model_name: str) -> TokenIds:
    """Each letter's token as it would follow the slot."""
    slot, *answered = tokenizer(
        [_SLOT, *(f"{_SLOT} {letter}" for letter in LETTERS)], add_special_tokens=False
    ).input_ids
    found: TokenIds = []
    for letter, ids in zip(LETTERS, answered, strict=True):
        if ids[:-1] != slot or ids[-1] in (*found, tokenizer.unk_token_id):
            raise ModelError(
                f"The tokenizer of {model_name} has no single token for ' {letter}', so the letter "
                "head can't read an answer from it. Choose another head.backbone."
            )
        found.append(ids[-1])
    return found
