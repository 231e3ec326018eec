"""Scores predictions against labels, and stores the results."""
