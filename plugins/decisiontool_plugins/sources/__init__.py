"""Holds the bundled data sets, which are the entry points of `decisiontool.sources`."""
