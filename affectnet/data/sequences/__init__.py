"""Waveforms, token ids and frame tables, as the datasets and batches of an end-to-end model."""
