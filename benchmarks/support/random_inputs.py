"""Randomly initialised encoders and generated inputs. Speed depends only on their sizes, so they need no download."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from scipy.io import wavfile

SAMPLE_RATE = 16_000
WORDS = [f"w{index}" for index in range(5000)]
BASE_WIDTH = 768
HEAD_WIDTH = 64


def save_random_model(architecture: str, layer_count: int, directory: Path, width: int = BASE_WIDTH) -> None:
    """Save a ``bert``, ``wav2vec2`` or ``whisper`` model, with its tokenizer or feature extractor."""
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    head_count = width // HEAD_WIDTH
    size: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": head_count,
        "num_hidden_layers": layer_count,
    }
    whisper_size: dict[str, Any] = {
        "d_model": width,
        "encoder_ffn_dim": 4 * width,
        "encoder_attention_heads": head_count,
        "decoder_attention_heads": head_count,
    }
    configs = {
        "bert": transformers.BertConfig(**size),
        "wav2vec2": transformers.Wav2Vec2Config(**size, conv_dim=[min(width, 512)] * 7),
        "whisper": transformers.WhisperConfig(**whisper_size, encoder_layers=layer_count, decoder_layers=1),
    }
    preprocessors = {
        "bert": transformers.BertTokenizer(vocab=vocabulary),
        "wav2vec2": transformers.Wav2Vec2FeatureExtractor(),
        "whisper": transformers.WhisperFeatureExtractor(),
    }
    transformers.AutoModel.from_config(configs[architecture]).save_pretrained(directory)
    preprocessors[architecture].save_pretrained(directory)


def generate_inputs(column: str, count: int, directory: Path) -> list[str]:
    """Return ``count`` sentences with the lengths of MELD's lines, or paths of noise with those of EmoDB's clips."""
    random = np.random.default_rng(0)
    if column == "text":
        lengths = 2 + random.geometric(0.1, count)
        return [" ".join(WORDS[index] for index in random.integers(len(WORDS), size=length)) for length in lengths]
    paths = [str(directory / f"{index}.wav") for index in range(count)]
    for path, seconds in zip(paths, random.lognormal(0.95, 0.35, count), strict=True):
        wavfile.write(path, SAMPLE_RATE, random.integers(-9000, 9000, int(seconds * SAMPLE_RATE), np.int16))
    return paths
