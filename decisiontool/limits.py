"""Limits on input: far above real use, and low enough that a refusal is quick."""

LINE_BYTES = 32 << 20
JSON_NESTING = 64
UNPACKED_BYTES = 2 << 30
STATE_CHARACTERS = 1_000_000
NAME_CHARACTERS = 1_000
OPTIONS_PER_QUESTION = 10_000
QUESTIONS_PER_REQUEST = 1_000
