"""Servers that the pipeline starts on loopback."""
