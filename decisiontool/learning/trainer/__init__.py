"""Trains a head on one process or several, and knows nothing of the store."""
