"""Finds, loads, saves, promotes and prunes runs. A run is a stored head with its provenance."""
