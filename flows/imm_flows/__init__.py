"""The IMM pipeline."""
