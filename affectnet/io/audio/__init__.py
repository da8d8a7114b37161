"""Audio input: decoding, validation, segmentation into clips and acoustic fingerprints."""
