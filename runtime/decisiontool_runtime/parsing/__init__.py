"""Parses untrusted requests, and the single values that they and log files hold."""
