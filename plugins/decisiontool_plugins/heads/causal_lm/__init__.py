"""The `letter` head, which reads the logits of option letters from a causal language model."""
