"""The pipeline that applies preprocessing steps and feature extractors to a manifest, through the cache."""
