"""Runs simulations, the demo and sweeps, in this process or on Ray."""
