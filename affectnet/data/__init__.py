"""The DataModule and its pipeline: manifests, targets, splits, leakage checks, datasets and augmentation."""
