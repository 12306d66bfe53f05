"""A served model that is kept up to date from an inbox."""
