"""Serves the System One API over HTTP.

This package checks requests and translates errors. `decisiontool.serving` makes the decisions.
"""
