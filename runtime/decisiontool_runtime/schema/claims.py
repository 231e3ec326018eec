"""Handles states that pair evidence with a claim, and the verdicts yes, no and TBD (can't tell)."""

from collections.abc import Sequence
from functools import lru_cache

from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.schema.records import Content, as_text, value_as_text

YES, NO, TBD = VERDICTS = ("yes", "no", "tbd")

EVIDENCE_KEYS = ("evidence", "premise")
CLAIM_KEYS = ("claim", "hypothesis")

_SPELLINGS = {
    **dict.fromkeys((YES, "true", "entailment"), YES),
    **dict.fromkeys((NO, "false", "contradiction"), NO),
    **dict.fromkeys((TBD, "neutral"), TBD),
}


def parse_verdict(name: str) -> str | None:
    return _SPELLINGS.get(normalise_name(name))


@lru_cache(maxsize=1024)
def parse_verdicts(options: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return each option's verdict, or None unless the options are yes, no and optionally TBD."""
    if len(options) > len(VERDICTS):
        return None
    verdicts = tuple(parse_verdict(name) or "" for name in options)
    return verdicts if sorted(verdicts) in ([NO, YES], [NO, TBD, YES]) else None


def find_tbd_index(options: Sequence[str]) -> int | None:
    verdicts = parse_verdicts(tuple(options)) or ()
    return verdicts.index(TBD) if TBD in verdicts else None


def build_claim_state(evidence: Content, claim: str) -> Content:
    return {EVIDENCE_KEYS[0]: evidence, CLAIM_KEYS[0]: claim}


def split_claim_state(state: Content) -> tuple[str, str | None]:
    """Return a state's evidence, and its claim or None."""
    key = next((k for k in CLAIM_KEYS if k in state), None) if isinstance(state, dict) else None
    if key is None or not isinstance(state, dict):
        return as_text(state), None
    rest = {name: value for name, value in state.items() if name != key}
    alone = len(rest) == 1 and next(iter(rest)) in EVIDENCE_KEYS
    return value_as_text(next(iter(rest.values())) if alone else rest), value_as_text(state[key])
