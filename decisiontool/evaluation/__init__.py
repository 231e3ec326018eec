"""Measures and compares heads, against labels or from logged outcomes."""
