"""Bounds and tests that stay valid when a log leaves some rows unknown, or drifts over time."""
