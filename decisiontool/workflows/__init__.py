"""One module for each thing that a user does. Only this layer joins store, learning and stats.

Modules import `decisiontool.learning` inside the functions that need it, so that commands which
only read the store never pay for torch.
"""
