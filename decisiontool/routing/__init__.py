"""Turns probabilities into a choice to act or defer, and searches for thresholds.

Everything here is a pure function of arrays and rules.
"""
