"""Turns the results of each domain package into tables and paragraphs."""
