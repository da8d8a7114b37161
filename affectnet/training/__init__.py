"""``fit``, ``validate``, ``test`` and ``extract``, and the backends that train the models."""
