"""The store's own errors, since it can't import the core's."""


class StoreError(Exception):
    """The store can't be opened or written. The message is fit to show to a user."""
