"""Entry points of the group `decisiontool.heads`."""
