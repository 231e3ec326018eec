"""Statistics on plain arrays. Nothing in this package depends on a model, a file or the store."""
