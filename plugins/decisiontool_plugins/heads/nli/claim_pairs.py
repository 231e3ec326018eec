"""Any field as pairs of evidence and a claim, and how their verdicts become its logits."""

import math
import re
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from decisiontool.schema import claims
from decisiontool.schema.records import Content, Field, Option, as_text
from decisiontool_plugins.heads.option_text import format_named_option

# Where the subject of a question can be told without parsing it.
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
    """A column of `readings`."""

    YES = 0
    NO = 1
    TBD = 2
    EITHER_YES = 3
    """Yes where TBD isn't offered: it gets half of TBD's probability."""
    EITHER_NO = 4
    HOLDS = 5
    """The log-probability of YES, by which the options of any other question compete."""
    DEFER = 6


_THREE_WAY = {
    claims.YES: VerdictColumn.YES,
    claims.NO: VerdictColumn.NO,
    claims.TBD: VerdictColumn.TBD,
}
_TWO_WAY = {claims.YES: VerdictColumn.EITHER_YES, claims.NO: VerdictColumn.EITHER_NO}


def compute_verdict_columns(logits: Tensor) -> Tensor:
    """[pairs, Reading] from the logits of YES, NO and TBD."""
    yes, no, tbd = logits.unbind(dim=1)
    half, holds = tbd - math.log(2), logits.log_softmax(dim=1)[:, 0]
    columns = [yes, no, tbd, yes.logaddexp(half), no.logaddexp(half), holds, tbd - yes.maximum(no)]
    return torch.stack(columns, dim=1)


def build_field_pairs(state: Content, field: Field) -> list[tuple[ClaimPair, VerdictColumn]]:
    """For each option, the pair that answers it."""
    evidence, claim = claims.split_claim_state(state)
    verdicts = claims.parse_verdicts(field.keys) if field.kind != "score" else None
    if verdicts is None:
        return [
            (ClaimPair(as_text(state), _of_option(field, o)), VerdictColumn.HOLDS)
            for o in field.options
        ]
    described = {v: as_text(o.description) for v, o in zip(verdicts, field.options, strict=True)}
    if field.label is not None:
        evidence, claim = as_text(state), _of_option(field, field.label)
    claim = claim or as_text(field.instructions) or described[claims.YES]
    if not claim and described[claims.NO]:
        opposite = {claims.YES: claims.NO, claims.NO: claims.YES}
        claim, verdicts = described[claims.NO], tuple(opposite.get(v, v) for v in verdicts)
    if not claim:  # As `--map state=A+B` joins two columns.
        evidence, _, claim = evidence.rpartition("\n\n")
    pair, table = (
        ClaimPair(evidence, rewrite_as_statement(claim)),
        _THREE_WAY if len(verdicts) == 3 else _TWO_WAY,
    )
    return [(pair, table[verdict]) for verdict in verdicts]


def rewrite_as_statement(claim: str) -> str:
    """A question as the statement that yes would make: a backbone has learned only statements."""
    if not claim.endswith("?") or (found := _QUESTION.fullmatch(claim)) is None:
        return claim
    subject, verb = found["subject"], found["verb"].lower()
    first, space, rest = found["rest"].partition(" ")
    if verb == "does" and re.fullmatch(r"[a-z]+", first) and first != "not":
        said = "has" if first == "have" else re.sub(r"(?<=[^aeiou])y$", "ie", first) + "s"
        said = re.sub(r"([sxzo]|[cs]h)s$", r"\1es", said) if first != "have" else said
    else:
        said = first if verb == "do" and first != "not" else f"{verb} {first}"
    return f"{subject[0].upper()}{subject[1:]} {said}{space}{rest}."


def _of_option(field: Field, option: Option) -> str:
    text = as_text(option.description) if field.kind == "score" else format_named_option(option)
    asked = as_text(field.instructions)
    return f"{asked} {text}" if asked and field.kind == "score" else f"This is about {text}."
