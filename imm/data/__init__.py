"""From data sets, folders and tables to sequences of tasks."""
