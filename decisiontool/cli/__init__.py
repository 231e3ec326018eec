"""The commands. They gather input and show results, and import what they need only when run."""
