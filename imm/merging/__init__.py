"""Merges of posteriors."""
