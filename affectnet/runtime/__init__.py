"""Devices, numeric precision, processes, progress bars and atomic file writes."""
