"""The `pair` head, which scores each claim with a natural language inference model."""
