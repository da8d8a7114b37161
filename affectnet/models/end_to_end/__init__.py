"""The end-to-end model, which trains on frames and tokens."""
