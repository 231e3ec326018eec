"""Writes the JSON that an audit record's hash covers: that of `json.dumps`, with no spaces."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from pydantic_core import to_json

encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_probabilities(values: Sequence[float]) -> str:
    """Return exactly what `encode_json` does, several times as fast.

    Python takes most of a microsecond to write a float, which would be most of the time that a
    record with dozens of options takes to hash.
    """
    # A record that was tampered with may hold a negative number or None.
    with suppress(TypeError):
        if _is_respelling_exact() and values and min(values) >= 0:
            return _respell_floats(values)
    return encode_json(values)


def _respell_floats(values: Sequence[float]) -> str:
    """Write floats with pydantic, which gives Python's digits, and change to Python's notation."""
    texts = to_json(values).decode()[1:-1].split(",")
    for index, value in enumerate(values):
        if 1e-9 <= value < 1e-4:
            text = texts[index]
            if value < 1e-5:  # 1.5e-6 becomes 1.5e-06.
                texts[index] = f"{text[:-1]}0{text[-1]}"
            else:  # 0.000015 becomes 1.5e-05.
                texts[index] = f"{text[6]}.{text[7:]}e-05" if text[7:] else f"{text[6]}e-05"
    return f"[{','.join(texts)}]"


@cache
def _is_respelling_exact() -> bool:
    """Return whether the installed pydantic has the notation that `_respell_floats` expects."""
    probes = [float(f"{digits}e{power}") for digits in (0, 1, 1.25) for power in range(-25, 25)]
    with suppress(IndexError):
        return _respell_floats(probes) == encode_json(probes)
    return False
