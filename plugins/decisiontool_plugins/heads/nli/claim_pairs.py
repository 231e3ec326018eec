"""Rewrites any field as pairs of evidence and a claim, and turns their verdicts into logits."""

import math
import re
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from decisiontool_runtime.heads.option_text import format_choice_or_level
from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.records import Content, Field, Option, as_text

# Matches the yes-or-no questions whose subject can be match without a parser.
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
    """A column of `compute_verdict_columns`. Each option takes its logit from one column."""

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


def compute_verdict_columns(logits: Tensor) -> Tensor:
    """Return [pairs, VerdictColumn] from the logits of YES, NO and TBD."""
    yes, no, tbd = logits.unbind(dim=1)
    half, holds = tbd - math.log(2), logits.log_softmax(dim=1)[:, 0]
    columns = [yes, no, tbd, yes.logaddexp(half), no.logaddexp(half), holds, tbd - yes.maximum(no)]
    return torch.stack(columns, dim=1)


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
