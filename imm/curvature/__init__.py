"""Curvature of the loss: how much each task cares about each weight."""
