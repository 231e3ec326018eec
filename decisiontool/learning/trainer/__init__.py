"""Trains a head in one process or several, without using the store."""
