"""Accuracy and the continual-learning measures built on it."""
