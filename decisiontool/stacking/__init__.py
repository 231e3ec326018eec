"""The default learner's method: simple models, stacked with weights fitted to out-of-fold outcomes.

Nothing here imports torch or opens the store. docs/concepts/training.md describes the method.
"""
