"""A policy's rules, and how they turn a head's answers into actions or deferrals."""
