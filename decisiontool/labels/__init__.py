"""Loads, splits, mixes and checks labelled data sets for a workspace."""
