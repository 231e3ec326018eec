"""Rules that turn probabilities into act or defer. Pure functions: no model and no store."""
