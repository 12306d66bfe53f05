"""The record of everything computed, kept in MLflow."""
