"""Stored formats: the run directory, checkpoints and exports, with their schemas and migrations."""
