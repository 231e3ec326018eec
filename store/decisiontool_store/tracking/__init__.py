"""Stores runs, evaluations, studies and the exported copies of heads."""
