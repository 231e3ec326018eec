"""The command line. A command reads its flags, calls the workspace and shows the result.

Commands import heavy libraries only when they run, so that `--help` starts quickly.
"""
