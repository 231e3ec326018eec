"""Answers decision requests with NumPy and onnxruntime."""
