"""Estimates how good a head is from logged outcomes, on rows that it was not trained on."""
