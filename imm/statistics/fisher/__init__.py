"""The diagonal Fisher: how much a task cares about each weight."""
