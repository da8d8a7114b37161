"""Speaker-independent train, validation and test splits."""
