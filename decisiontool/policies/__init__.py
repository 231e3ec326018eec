"""Fits, versions, replays and monitors policies, and edits the options that they name."""
