"""Answers requests, logs each decision, and reads the audit trail."""
