"""Holds the bundled file formats, which are the entry points of `decisiontool.formats`."""
