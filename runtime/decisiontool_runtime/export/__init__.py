"""Reads an exported folder, and answers from it."""
