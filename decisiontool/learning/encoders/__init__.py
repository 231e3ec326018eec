"""Pretrained text encoders: their settings, their ONNX graphs, and their cached features.

Only `batching`, `conversion`, `cross_encoder`, `precision` and `torch_embedding` import torch.
"""
