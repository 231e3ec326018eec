"""Holds all of decisiontool's SQL. This package is internal: use `decisiontool.Workspace`."""
