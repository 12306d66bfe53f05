"""The cached steps that flows are built from."""
