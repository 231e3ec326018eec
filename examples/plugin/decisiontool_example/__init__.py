"""An example of a plugin package. docs/reference/plugins.md explains it."""
