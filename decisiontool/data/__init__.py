"""Reads and writes users' files, and loads public data sets."""
