"""Finds, converts, samples and splits labelled data sets."""
