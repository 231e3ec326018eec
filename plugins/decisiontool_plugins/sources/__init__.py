"""Entry points of the group `decisiontool.sources`."""
