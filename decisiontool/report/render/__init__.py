"""Writes pages and results as terminal text, Markdown, JSON, CSV, figures and HTML."""
