"""Compares heads with each other: paired differences, results tables and seed curves."""
