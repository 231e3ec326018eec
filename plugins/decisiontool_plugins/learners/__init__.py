"""Entry points of the group `decisiontool.learners`."""
