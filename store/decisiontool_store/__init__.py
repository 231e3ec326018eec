"""All of decisiontool's SQL. Internal: programs use `decisiontool.Workspace`."""
