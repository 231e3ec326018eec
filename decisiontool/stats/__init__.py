"""Statistics on plain arrays. Nothing here knows a model, a file or the store."""
