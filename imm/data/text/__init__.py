"""Text: from a table's text columns to tokens."""
