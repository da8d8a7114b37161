"""How each transformers architecture embeds its input and calls its blocks."""
