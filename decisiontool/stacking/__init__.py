"""The default learner's method, on plain arrays: simple models, combined by out-of-fold outcomes.

Nothing here imports torch or opens the store. docs/concepts/training.md describes the method.
"""
