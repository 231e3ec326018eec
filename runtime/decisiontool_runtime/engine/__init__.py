"""Tokenizes texts, and runs encoders on onnxruntime."""
