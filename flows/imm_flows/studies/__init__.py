"""A comparison of methods over seeds: its config, its plan and its results."""
