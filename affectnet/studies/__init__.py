"""Studies, which train and compare many models: ``ablate``, ``layers``, ``sweep``, ``transfer`` and ``explain``."""
