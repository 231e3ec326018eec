"""Defines the contracts for heads and learners, and trains and runs heads.

`predictor`, `predictions`, `paths` and `backbones` can be imported without torch.
"""
