"""Sets limits on input. They are far above real use, but low enough that a refusal is quick."""

LINE_BYTES = 32 << 20
JSON_NESTING = 64
UNPACKED_BYTES = 2 << 30
STATE_CHARACTERS = 1_000_000
NAME_CHARACTERS = 1_000
OPTIONS_PER_QUESTION = 10_000
QUESTIONS_PER_REQUEST = 1_000
MEDIA_BYTES = 256 << 20
MEDIA_PIXELS = 50_000_000
FILES_PER_STATE = 16
FIELDS_PER_STATE = 1_000
FIELD_MAGNITUDE = 1e30
"""The largest number that a structured field may hold. It fits in a float32."""
