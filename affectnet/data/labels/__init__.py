"""Readers and validation of target values: label columns, individual raters, vote counts and rating scales."""
