"""Limits on input: far above real use, and low enough that a refusal is quick."""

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
"""The largest number that a structured field may hold, which float32 holds too."""

# A server's are lower, since one request's work holds up everyone else's.
BODY_BYTES = 32 << 20
"""As sent, and again once it is decompressed."""
BODY_SECONDS = 30
BODY_BYTES_IN_FLIGHT = 256 << 20
"""Of all requests together, as sent and as decompressed."""
PLACEHOLDER_CHARACTERS = 100
SERVED_CHARACTERS = 256_000
"""Of the state and the questions: about the 64,000 tokens that the hosted API takes."""
SERVED_TOKENS = 16_384
"""That the head reads for one request, unless `--max-tokens` says otherwise."""
SERVED_QUESTIONS = 512
SERVED_OPTIONS = 255
"""For one question, unless `--max-options` says otherwise."""
SERVED_OPTIONS_PER_REQUEST = 10_000
SERVED_OUTCOMES = 1_000
SERVED_QUEUE_LENGTH = 256
