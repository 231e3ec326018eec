"""Turns texts into vectors, for the `encoder` and `candidate` heads."""
