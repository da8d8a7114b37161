"""Detection of data leakage: duplicate rows, speaker overlap, and targets among the features."""
