"""Automatic speech recognition (ASR) with Whisper."""
