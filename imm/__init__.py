"""Incremental Moment Matching for PyTorch."""
