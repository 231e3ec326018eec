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

# The server's limits are lower, because the work for one request delays all the others.
BODY_BYTES = 32 << 20
"""The largest request body, both as sent and after decompression."""
BODY_SECONDS = 30
BODY_BYTES_IN_FLIGHT = 256 << 20
"""The total size of all request bodies in progress, as sent and as decompressed."""
PLACEHOLDER_CHARACTERS = 100
SERVED_CHARACTERS = 256_000
"""The length of the state and the questions together. The hosted API takes about as much: 64,000
tokens."""
SERVED_TOKENS = 16_384
"""The tokens that the head reads for one request, unless `--max-tokens` is given."""
SERVED_QUESTIONS = 512
SERVED_OPTIONS = 255
"""The options of one question, unless `--max-options` is given."""
SERVED_OPTIONS_PER_REQUEST = 10_000
SERVED_OUTCOMES = 1_000
SERVED_QUEUE_LENGTH = 256

REVIEW_ROWS = 100_000
