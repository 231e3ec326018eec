"""Rewrites any field as pairs of evidence and a claim."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from decisiontool_runtime.arrays import Flags, Ints, deduplicate_rows
from decisiontool_runtime.heads.option_text import format_choice_or_level
from decisiontool_runtime.heads.support import Fit
from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Content, Field, Option, Record, as_text

# Matches the yes-or-no questions whose subject can be found without a parser.
_QUESTION = re.compile(
    r"(?P<verb>is|are|was|were|has|have|had|does|do|did|can|could|may|might|must|should|will|would)"
    r" (?P<subject>(?:the|a|an|any|my|our|your|their|his|her) \S+"
    r"|(?:this|that) (?:message|text|e-?mail|ticket|request|review|comment|post|case|customer|user)"
    r"|i|you|he|she|it|we|they|this|that|these|those|there|someone|anyone|something|anything)"
    r" (?P<rest>[^?]+)\??",
    re.IGNORECASE,
)


class ClaimPair(NamedTuple):
    evidence: str
    claim: str


class VerdictColumn(IntEnum):
    """A value that is derived from a pair's verdicts. Each option's logit is one of them."""

    YES = 0
    NO = 1
    TBD = 2
    EITHER_YES = 3
    """YES for a field that doesn't offer TBD. YES and NO each get half of TBD's probability."""
    EITHER_NO = 4
    HOLDS = 5
    """The log-probability of YES, for a field whose options aren't verdicts."""
    DEFER = 6
    """The log-odds of TBD against the likelier of YES and NO."""


_THREE_WAY = {
    claims.YES: VerdictColumn.YES,
    claims.NO: VerdictColumn.NO,
    claims.TBD: VerdictColumn.TBD,
}
_TWO_WAY = {claims.YES: VerdictColumn.EITHER_YES, claims.NO: VerdictColumn.EITHER_NO}


@dataclass(frozen=True)
class PairTable:
    """The distinct pairs that some records need, and where each option finds its logit."""

    layout: Layout
    pairs: list[ClaimPair]
    pair_of: Ints
    """[fields, K]: each option's index in `pairs`, padded with -1."""
    column_of: Ints
    """[fields, K]: the `VerdictColumn` that holds each option's logit."""

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> "PairTable":
        fields = [build_field_pairs(record.state, f) for record in records for f in record.fields]
        pairs, pair_of = deduplicate_rows([[pair for pair, _ in options] for options in fields])
        column_of = np.zeros_like(pair_of)
        column_of[pair_of >= 0] = [column for options in fields for _, column in options]
        return cls(Layout(records), pairs, pair_of, column_of)

    @cached_property
    def can_defer(self) -> Flags:
        """Only a yes-or-no field defers on TBD. A three-way field offers TBD as an option."""
        return np.isin(self.column_of[:, 0], list(_TWO_WAY.values()))

    def group_by_record(self, by_pair: Sequence[int]) -> list[list[int]]:
        """Return, for each record, the values of its distinct pairs."""
        tables = np.split(self.pair_of, self.layout.starts[1:])
        return [[by_pair[i] for i in np.unique(table) if i >= 0] for table in tables]

    def measure_fits(self, tokens: Sequence[int], window: int, overlong: str) -> list[Fit]:
        """`tokens` has each pair's count, which is above `window` if the pair doesn't fit."""
        handling: Literal["truncated", "deferred"]
        handling = "deferred" if overlong == "defer" else "truncated"
        return [
            Fit(sum(min(n, window) for n in counts), handling if max(counts) > window else None)
            for counts in self.group_by_record(tokens)
        ]


def build_field_pairs(state: Content, field: Field) -> list[tuple[ClaimPair, VerdictColumn]]:
    """Return, for each option, the pair to score and the column that holds the option's logit."""
    evidence, claim = claims.split_claim_state(state)
    verdicts = claims.parse_verdicts(field.keys) if field.kind != "score" else None
    if verdicts is None:
        texts = (_format_claim(field, option) for option in field.options)
        return [(ClaimPair(as_text(state), text), VerdictColumn.HOLDS) for text in texts]
    described = {v: as_text(o.description) for v, o in zip(verdicts, field.options, strict=True)}
    if field.label is not None:
        evidence, claim = as_text(state), _format_claim(field, field.label)
    claim = claim or as_text(field.instructions) or described[claims.YES]
    if not claim and described[claims.NO]:
        opposite = {claims.YES: claims.NO, claims.NO: claims.YES}
        claim, verdicts = described[claims.NO], tuple(opposite.get(v, v) for v in verdicts)
    if not claim:  # `--map state=A+B` joins two columns with a blank line.
        evidence, _, claim = evidence.rpartition("\n\n")
    pair = ClaimPair(evidence, rewrite_as_statement(claim))
    table = _THREE_WAY if len(verdicts) == 3 else _TWO_WAY
    return [(pair, table[verdict]) for verdict in verdicts]


def rewrite_as_statement(claim: str) -> str:
    """Turn a yes-or-no question into a statement, since NLI models are trained on statements."""
    if not claim.endswith("?") or (match := _QUESTION.fullmatch(claim)) is None:
        return claim
    subject, verb = match["subject"], match["verb"].lower()
    first, space, rest = match["rest"].partition(" ")
    if verb == "does" and re.fullmatch(r"[a-z]+", first) and first != "not":
        predicate = "has" if first == "have" else _conjugate(first)
    else:
        predicate = first if verb == "do" and first != "not" else f"{verb} {first}"
    return f"{subject[0].upper()}{subject[1:]} {predicate}{space}{rest}."


def _conjugate(verb: str) -> str:
    """Return a regular verb's third person singular: wants, applies, matches."""
    stem = re.sub(r"(?<=[^aeiou])y$", "ie", verb)
    return stem + ("es" if stem.endswith(("s", "x", "z", "o", "ch", "sh")) else "s")


def _format_claim(field: Field, option: Option) -> str:
    text = format_choice_or_level(field, option)
    question = as_text(field.instructions)
    return f"{question} {text}" if question and field.kind == "score" else f"This is about {text}."
