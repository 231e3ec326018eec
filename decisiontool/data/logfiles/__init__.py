"""Parses users' logs, requests, predictions and label verdicts."""
