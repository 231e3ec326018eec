"""Results as tables and sentences, and those as terminal text, Markdown, CSV or JSON."""
