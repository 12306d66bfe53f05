"""Reading settings files, and the sections that studies and projects share."""
