"""Voice activity detection (VAD) and loudness normalisation."""
