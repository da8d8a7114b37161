"""Presentation of a run's results: the HTML report, terminal tables and the W&B summary."""
