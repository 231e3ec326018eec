"""Writes and verifies folders that leave the workspace: evidence and exported heads."""
