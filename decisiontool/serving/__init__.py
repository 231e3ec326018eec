"""Answers requests with a head, logs each decision durably, and reads the audit trail.

Nothing here knows about HTTP, which is the job of `decisiontool.server`.
"""
