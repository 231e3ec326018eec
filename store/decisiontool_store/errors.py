"""The store's errors. It defines its own because it can't import the core package."""


class StoreError(Exception):
    """The store can't be opened or written. The message is fit to show to a user."""


class StoreBusyError(StoreError):
    """Another process held the lock for longer than the caller would wait."""


def describe_disk_full(path: object) -> str:
    return (
        f"The disk that holds {path} is full. Whatever was stored before is safe: "
        "free some space, and run the command again."
    )
