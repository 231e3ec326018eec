"""Sets the limits of the server. They are lower than those on files, since clients share it."""

BODY_BYTES = 32 << 20
"""The largest request body, both as sent and after decompression."""
BODY_SECONDS = 30
BODY_BYTES_IN_FLIGHT = 256 << 20
"""The total size of all request bodies in progress, as sent and as decompressed."""
PLACEHOLDER_CHARACTERS = 100
CHARACTERS = 256_000
"""The length of the state and the questions together. The hosted API takes about as much: 64,000
tokens."""
TOKENS = 16_384
"""The tokens of one request, with its options, unless `--max-tokens` is given."""
QUESTIONS = 512
OPTIONS = 255
"""The options of one question, unless `--max-options` is given."""
OPTIONS_PER_REQUEST = 10_000
OUTCOMES = 1_000
QUEUE_LENGTH = 256
