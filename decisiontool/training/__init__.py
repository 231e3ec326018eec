"""Makes new runs by training, recalibration or refinement, and selects among runs."""
