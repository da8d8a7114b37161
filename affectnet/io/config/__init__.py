"""Conversion between Python objects and config values."""
