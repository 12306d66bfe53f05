"""Self-contained HTML pages with tables and figures, for the reports on studies and projects."""
