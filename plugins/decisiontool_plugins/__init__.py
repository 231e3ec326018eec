"""The bundled heads, learners, data sources and file formats, found by entry point."""
