"""Appends every change to a log to its audit chain, as an event with digests of the rows."""
