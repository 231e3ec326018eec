"""The two contracts, the training loop, selection and calibration. Needs torch."""
