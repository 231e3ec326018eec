"""Reading and writing users' files and public data sets."""
