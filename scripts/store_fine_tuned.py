"""Store fine-tuned runs of the installed release on tiny local encoders, for tests/stored_runs/fine_tuned.

The runs' files contain the output directory's path, so pass /tmp/fine_tuned, which the tests replace.
"""

import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
import transformers as hf
from scipy.io import wavfile

import affectnet
from affectnet.callbacks.checkpoint import RollingCheckpoint
from affectnet.features import Columns, Context, SpeechEncoder, TextEncoder
from affectnet.inference.export.synthetic_speech import synthesize_speech

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "day", "very"]
SIZE = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
WAVEFORM = SIZE | {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER = {"d_model": 8, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_layers": 0}
WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
SAMPLE_RATE = 8000
# The first recording is repeated to more than 60 s, which is longer than one window of any encoder.
LONG_CLIP_REPEATS = 305
OPTIONS: dict = {"report": False, "seed": 0, "trainer": {"max_epochs": 3, "accelerator": "cpu"}}


def save_models() -> None:
    torch.manual_seed(0)
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    for config, preprocessor in (
        (hf.Wav2Vec2Config.from_dict(WAVEFORM | {"do_stable_layer_norm": True}), hf.Wav2Vec2FeatureExtractor()),
        (hf.WavLMConfig.from_dict(WAVEFORM | {"num_buckets": 16}), hf.Wav2Vec2FeatureExtractor()),
        (hf.WhisperConfig.from_dict(WHISPER | {"vocab_size": 1}), hf.WhisperFeatureExtractor()),
        (hf.BertConfig.from_dict(SIZE | {"vocab_size": len(WORDS), "max_position_embeddings": 32}), tokenizer),
    ):
        network = hf.AutoModel.from_config(config)
        for weight in network.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        network.half().save_pretrained(f"models/{config.model_type}")
        preprocessor.save_pretrained(f"models/{config.model_type}")


def write_manifests(row_count: int = 24) -> None:
    rng, indices = np.random.default_rng(0), np.arange(row_count)
    Path("audio").mkdir()
    for index in indices:
        waveform = synthesize_speech(0.2 + index / 200, int(index))[::2]
        wavfile.write(f"audio/{index}.wav", SAMPLE_RATE, (waveform * 32767).astype(np.int16))
    texts = [" ".join(rng.choice(WORDS[5:], 2 + index % 4)) for index in indices]
    rows = pd.DataFrame({"audio": [f"audio/{index}.wav" for index in indices], "text": texts})
    rows = rows.assign(speaker=indices // 4, dialogue=indices // 8, turn=indices % 8, a=rng.normal(size=row_count))
    rows["valence"] = rows["text"].str.count("good") - rows["text"].str.count("bad") + rows["a"] / 3
    rows["emotion"] = np.where(indices % 2, "joy", "anger")
    rows.round(3).to_csv("manifest.csv", index_label="id")
    rows.round(3).iloc[:10].drop(columns=["valence", "emotion"]).to_csv("new.csv", index_label="id")


def make_data(features: dict[str, Any], **overrides: Any) -> affectnet.AffectData:
    settings: dict[str, Any] = {"targets": ["valence", "emotion"], "folds": 3, "seeds": 1, "cache_dir": "cache"}
    return affectnet.AffectData("manifest.csv", features=features, trim_pauses=False, **settings | overrides)


def store_run(name: str, data: affectnet.AffectData, model: Any) -> None:
    """Write the run, and its predictions for ``new.csv`` and for one long clip."""
    predictor = affectnet.Predictor(affectnet.fit(data, model, out=name, **OPTIONS).path / "model.ckpt")
    wavfile.write("long.wav", SAMPLE_RATE, np.tile(wavfile.read("audio/0.wav")[1], LONG_CLIP_REPEATS))
    long_row = pd.read_csv("new.csv").iloc[:1].assign(audio="long.wav")
    predictor.predict("new.csv").to_csv(f"{name}_predictions.csv", index=False)
    predictor.predict(long_row, whole=True).to_csv(f"{name}_long_predictions.csv", index=False)
    Path("long.wav").unlink()


def store_unfinished_run(data: affectnet.AffectData, model: Any) -> None:
    def save_and_interrupt(callback: RollingCheckpoint, trainer: Any, _: Any) -> None:
        callback.save_checkpoint(trainer)
        raise InterruptedError

    with mock.patch.object(RollingCheckpoint, "on_train_epoch_end", save_and_interrupt), suppress(InterruptedError):
        affectnet.fit(data, model, out="unfinished", **OPTIONS)


def store_runs(output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    save_models()
    write_manifests()
    create_model = partial(affectnet.EndToEndModel, projection_width=2, encoder_learning_rate=0.02)
    words = TextEncoder("models/bert", 2, trainable_layers=2, context_turns=2)
    multimodal = {
        "a": Columns(["a"]),
        "voice": SpeechEncoder("models/wav2vec2", pooling="mean_std", trainable_layers=2),
        "words": words,
        "context": Context("words", [2]),
    }
    speech = {
        "whisper": SpeechEncoder("models/whisper", "last", trainable_layers=2),
        "wavlm": SpeechEncoder("models/wavlm", precision="full", trainable_layers=1),
    }
    attention_model = create_model(pooling="attentive", fusion="cross_attention")
    store_run("multimodal", make_data(multimodal, center="speaker"), attention_model)
    store_run("speech", make_data(speech, targets=["valence"]), create_model(lora_rank=2, frozen_weight=0))
    store_unfinished_run(make_data({"words": words}, targets=["valence"]), create_model())
    affectnet.export("multimodal/model.ckpt", "multimodal_export")
    for directory in [*Path().glob("*/logs"), Path("cache")]:
        shutil.rmtree(directory)


if __name__ == "__main__":
    store_runs(Path(sys.argv[1]))
