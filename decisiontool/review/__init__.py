"""Chooses the rows whose labels are worth most, and turns a person's labels into corrections."""
