"""The baseline for encoders: transformers in float32, one input at a time, with the mean of every layer.

Usage: plain_encoding.py MODEL INPUTS.json. It prints the seconds spent on the inputs, without start-up.
"""

import json
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoModel, AutoTokenizer


@torch.inference_mode()
def time_encoding(model_name: str, inputs: list[str]) -> float:
    """Return the seconds to encode ``inputs``, which are texts or paths of 16-bit WAV files."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModel.from_pretrained(model_name, use_kernels=False).to(device).eval()
    reads_text = model.main_input_name == "input_ids"
    preprocess: Any = (AutoTokenizer if reads_text else AutoFeatureExtractor).from_pretrained(model_name)
    encoder = model.encoder if model.config.model_type == "whisper" else model

    def encode_input(item: str) -> torch.Tensor:
        if reads_text:
            batch = preprocess(item, truncation=True, return_tensors="pt")
        else:
            with wave.open(item) as file:
                samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
            batch = preprocess(samples, sampling_rate=16_000, return_tensors="pt")
        return torch.cat(encoder(**batch.to(device), output_hidden_states=True).hidden_states).mean(1).cpu()

    encode_input(inputs[0])  # Warm-up.
    start = time.perf_counter()
    for item in inputs:
        encode_input(item)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(time_encoding(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())))
