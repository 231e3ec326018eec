"""Entry points of the group `decisiontool.formats`."""
