"""Builds heads out of other heads, and saves and loads any head."""
