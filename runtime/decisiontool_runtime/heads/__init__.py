"""Loads a saved head, and computes its answers in NumPy."""
