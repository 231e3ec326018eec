"""Asks a language model to pick an option. `serving.cascade` decides when to ask."""
