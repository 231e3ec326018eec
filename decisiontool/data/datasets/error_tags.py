"""Tags a case with the kind of difficulty that its words suggest. The word lists are English."""

import re

from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.records import Content

OTHER = "other"

_WORD = re.compile(r"\w+(?:['\u2019]t)?")
_NEGATIONS = {
    "no", "not", "never", "none", "nobody", "nothing", "nowhere", "neither", "nor", "without",
    "cannot", "hardly",
}  # fmt: skip
_HEDGES = {
    "may", "might", "maybe", "could", "perhaps", "possibly", "probably", "likely", "seems", "seem",
    "appears", "apparently", "sometimes", "allegedly", "reportedly", "unsure",
}  # fmt: skip
_NUMBERS = {
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
    "twelve", "twenty", "dozen", "hundred", "thousand", "million", "billion", "half",
}  # fmt: skip
_STOP_WORDS = {
    "a", "an", "the", "is", "are", "was", "were", "be", "been", "of", "in", "on", "at", "to", "for",
    "with", "and", "or", "by", "it", "its", "this", "that", "there", "has", "have", "had", "do",
    "does", "did",
}  # fmt: skip
_LONG_TEXT_WORDS = 50
_HIGH_OVERLAP, _LOW_OVERLAP = 0.7, 0.3


def tag_difficulty(state: Content, instructions: Content | None, answer: str | None) -> str:
    """Return the first tag that fits the case. `answer` is the right option, if that is known."""
    evidence, claim = claims.split_claim_state(state)
    verdict = claims.parse_verdict(answer or "")
    if claim is None and verdict is not None and isinstance(instructions, str):
        claim = instructions
    first, second = (_WORD.findall(text.casefold()) for text in (evidence, claim or ""))
    stated, claimed = ([w for w in words if w not in _STOP_WORDS] for words in (first, second))
    shared = [word for word in claimed if word in stated]
    overlap = len(shared) / max(len(claimed), 1)
    numbers = [{w for w in words if w in _NUMBERS or w[0].isdigit()} for words in (first, second)]
    traits = {
        "negation": _has_negation(first) != _has_negation(second),
        "number swap": bool(numbers[0] and numbers[1] - numbers[0]),
        "role swap": overlap == 1 and verdict != claims.YES and _is_reordered(stated, shared),
        "high-overlap contradiction": verdict == claims.NO and overlap >= _HIGH_OVERLAP,
        "low-overlap support": bool(claimed) and verdict == claims.YES and overlap <= _LOW_OVERLAP,
        "hedge": not _HEDGES.isdisjoint([*first, *second]),
        "long text": len(first) + len(second) >= _LONG_TEXT_WORDS,
    }
    return next((name for name, fits in traits.items() if fits), OTHER)


def _has_negation(words: list[str]) -> bool:
    return any(word in _NEGATIONS or word.endswith(("'t", "\u2019t")) for word in words)


def _is_reordered(evidence: list[str], shared: list[str]) -> bool:
    positions = [evidence.index(word) for word in dict.fromkeys(shared)]
    return positions != sorted(positions)
