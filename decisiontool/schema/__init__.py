"""The shapes of questions, interactions and records."""
