"""An extractor that signals its own process, as SLURM does before a job's time limit."""

import os
import signal

import numpy as np

from affectnet.features import TextExtractor


class SignallingExtractor(TextExtractor):
    def __init__(self, signal_name: str, input: str = "text"):
        self.signal_name, self.input = signal_name, input

    def load(self, device):
        os.kill(os.getpid(), getattr(signal, self.signal_name))

    def extract(self, inputs):
        return [np.array([len(text)], dtype=float) for text in inputs]
