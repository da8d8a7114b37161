"""Encoders with ``precision: int8``, from their vectors to a checkpoint's predictions."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import tiny_models
import torch
from helpers import RAW_AUDIO, make_component

import affectnet
from affectnet import InputError, Predictor
from affectnet.features import SpeechEncoder, TextClassifier, TextEncoder
from affectnet.features.whisper_network import WhisperNetwork, load_whisper_network
from affectnet.io.audio.decoding import decode_audio

RNG = np.random.default_rng(0)
# Some inputs have equal numbers of frames or tokens.
CLIPS = [RNG.normal(0, 0.1, size).astype(np.float32) for size in (9000, 20_001, 300, 9010)]
TEXTS = ["good day", "", "very very bad day very bad", "bad day", "none none"]
QUICK_ARCHITECTURES = ("wav2vec2", "wavlm", "whisper", "bert")
ARCHITECTURES = [
    pytest.param(name, marks=() if name in QUICK_ARCHITECTURES else pytest.mark.slow)
    for name in (*tiny_models.SPEECH, "exhubert", *tiny_models.TEXT, *tiny_models.TEXT_VARIANTS)
]


def load_encoder(encoder_class, model, precision, layer="all"):
    encoder = encoder_class(model, layer, precision=precision)
    encoder.load(torch.device("cpu"))
    return encoder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_vectors_are_close_to_float32_and_independent_of_batch(tiny, architecture):
    is_text = architecture in tiny_models.TEXT | tiny_models.TEXT_VARIANTS
    encoder_class, inputs = (TextEncoder, TEXTS) if is_text else (SpeechEncoder, CLIPS)
    full = np.stack(load_encoder(encoder_class, tiny(architecture), "full").extract(inputs))
    for precision in ("int8", "int8_weights"):
        encoder = load_encoder(encoder_class, tiny(architecture), precision)
        batched = np.stack(encoder.extract(inputs))
        assert 1e-4 < np.linalg.norm(batched - full) / np.linalg.norm(full) < 0.05
        single = np.concatenate([encoder.extract([item]) for item in inputs])
        np.testing.assert_allclose(batched, single, rtol=0, atol=2e-5)


@pytest.mark.parametrize("layer", [0, 1, 2, "all"])
@pytest.mark.parametrize("architecture", ["whisper", "transcriber"])
def test_whisper_network_matches_transformers(tiny, monkeypatch, architecture, layer):
    vectors = np.stack(load_encoder(SpeechEncoder, tiny(architecture), "int8", layer).extract(CLIPS))
    assert isinstance(load_whisper_network(tiny(architecture), None, None), WhisperNetwork)
    monkeypatch.setattr("affectnet.features.speech_encoder.load_whisper_network", lambda *_: None)
    expected = np.stack(load_encoder(SpeechEncoder, tiny(architecture), "int8", layer).extract(CLIPS))
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: weights.pop("encoder.layers.0.fc1.weight"),
        lambda weights: weights.update({"encoder.layers.0.adapter.weight": torch.ones(2)}),
    ],
    ids=["missing", "unexpected"],
)
def test_nonstandard_whisper_weights_are_rejected(tiny, edit):
    weights_path = f"{shutil.copytree(tiny('whisper'), 'model')}/model.safetensors"
    weights = safetensors.torch.load_file(f"{tiny('whisper')}/model.safetensors")
    edit(weights)
    safetensors.torch.save_file(weights, weights_path, {"format": "pt"})
    with pytest.raises(InputError, match="do not match WhisperModel"):
        load_encoder(SpeechEncoder, "model", "int8", layer=1)


def test_whisper_layer_beyond_model_is_rejected(tiny):
    with pytest.raises(InputError, match=r"has no layer 3\. Choose 0 to 2"):
        load_encoder(SpeechEncoder, tiny("whisper"), "int8", layer=3)


def test_whisper_vectors_are_independent_of_thread_count(tiny, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    encoder = load_encoder(SpeechEncoder, tiny("whisper"), "int8", layer=1)
    torch.set_num_threads(1)
    expected = np.stack(encoder.extract(CLIPS))
    torch.set_num_threads(3)
    np.testing.assert_array_equal(np.stack(encoder.extract(CLIPS * 6)), np.tile(expected, (6, 1, 1)))
    assert torch.get_num_threads() == 3


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/wav2vec2-base-960h", "openai/whisper-base"])
def test_published_model_changes_much_less_than_clips_differ(corpora, model):
    clips = [decode_audio(path)[4000:20_000] for path in sorted((corpora / "emodb/wav").glob("*.wav"))[::70]]
    full = np.stack(load_encoder(SpeechEncoder, model, "full", 3).extract(clips))
    encoder = load_encoder(SpeechEncoder, model, "int8", 3)
    int8 = np.stack(encoder.extract(clips))
    assert 0 < np.linalg.norm(int8 - full) < 0.15 * np.linalg.norm(full - full.mean(0))
    np.testing.assert_array_equal(encoder.extract(clips[2:3])[0], int8[2])


@pytest.mark.slow
def test_cache_checkpoint_and_export_keep_precision(project, tiny):
    project.add_audio()
    project.data |= RAW_AUDIO | {"targets": ["valence"], "folds": 2}
    recordings = [project.directory / path for path in project.rows["audio"][:5]]
    runs = {}
    for precision in ("auto", "int8"):  # Both runs share one cache.
        voice = make_component("SpeechEncoder", model=tiny("whisper"), precision=precision)
        project.data["features"] = {"voice": voice}
        runs[precision] = project.fit(precision, "--trainer.max_epochs", 2)
    full, int8 = (affectnet.Run(project.directory / name).predictions["prediction"].astype(float) for name in runs)
    assert not full.equals(int8)
    assert int8.corr(full) > 0.95

    directory = affectnet.export(runs["int8"].checkpoint, "export")
    description = json.loads((directory / "affectnet.json").read_text())["data"]
    assert description["recipe"]["features"]["voice"]["arguments"]["precision"] == "int8"
    exported, trained = (
        Predictor(path).predict(recordings)["valence"] for path in (directory, runs["int8"].checkpoint)
    )
    np.testing.assert_allclose(exported, trained, rtol=0, atol=1e-6)


def test_other_pretrained_models_reject_int8():
    with pytest.raises(InputError, match="precision"):
        TextClassifier("some/model", precision="int8")
