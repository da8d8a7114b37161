"""Pause trimming and loudness normalisation, on real speech and against the silero-vad package."""

import logging
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from helpers import ROOT, make_component, make_tone
from hypothesis import given
from hypothesis import strategies as st

import affectnet
from affectnet.cli import main
from affectnet.features import AudioExtractor
from affectnet.features.vad import silero
from affectnet.features.vad.detection import select_frames, split_into_frames

SAMPLE_RATE = 16_000
SILERO_SCRIPT = """
import silero_vad, torch
model = silero_vad.load_silero_vad(onnx=True)
torch.save(model.audio_forward(torch.load("audio.pt"), 16000), "probabilities.pt")
"""


class DurationAndLevel(AudioExtractor):
    def extract(self, inputs):
        return [np.array([clip.size / SAMPLE_RATE, clip.std()]) for clip in inputs]


@pytest.fixture
def clips(corpora):
    return [soundfile.read(path, dtype="float32")[0] for path in sorted(corpora.glob("emodb/wav/*.wav"))[::60]]


def measure_preprocessed(waveforms, **settings):
    """Return the durations in seconds and the RMS levels [2, waveforms] of the audio that an extractor receives."""
    paths = [f"{index}.wav" for index in range(len(waveforms))]
    for path, waveform in zip(paths, waveforms, strict=True):
        soundfile.write(path, waveform, SAMPLE_RATE, "FLOAT")
    data = affectnet.AffectData(pd.DataFrame({"audio": paths}), features={"measures": DurationAndLevel()}, **settings)
    (table_path,) = affectnet.extract(data, out="out", overwrite=True)
    return pd.read_parquet(table_path).drop(columns="id").to_numpy(float).T


def generate_noise(seconds):
    return np.random.default_rng(0).normal(0, 1e-3, [round(seconds * SAMPLE_RATE)]).astype(np.float32)


@pytest.mark.slow
def test_silero_matches_package_without_importing_it(clips, monkeypatch):
    pytest.importorskip("onnxruntime")
    frames = split_into_frames(torch.from_numpy(np.concatenate(clips[:3])))
    torch.save(frames.flatten()[None], "audio.pt")
    subprocess.run([sys.executable, "-c", SILERO_SCRIPT], check=True)
    monkeypatch.setattr(silero, "FRAMES_PER_BLOCK", 50)
    probabilities = silero.load_silero_vad(torch.device("cpu"))(frames[None])
    torch.testing.assert_close(probabilities, torch.load("probabilities.pt"), atol=1e-4, rtol=0)
    assert "silero_vad" not in sys.modules  # Importing it would limit PyTorch to one thread.


@pytest.mark.slow
def test_preprocessing_is_invariant_to_gain_offset_and_padding(clips):
    durations, levels = measure_preprocessed(clips)
    assert (durations > 0.75 * np.array(list(map(len, clips))) / SAMPLE_RATE).all()
    np.testing.assert_allclose(levels, 0.05, rtol=0.15)
    for gain, offset in [(0.01, 0), (10, 0), (0.5, 0.2)]:
        actual = measure_preprocessed([gain * clip + offset for clip in clips])
        np.testing.assert_allclose(actual, [durations, levels], rtol=1e-3)
    padded_clips = [np.concatenate([generate_noise(1.5), clip, generate_noise(3)]) for clip in clips]
    padded_durations, padded_levels = measure_preprocessed(padded_clips)
    np.testing.assert_allclose(padded_durations, durations, atol=0.35)
    np.testing.assert_allclose(padded_levels, levels, rtol=0.1)


def test_short_pause_is_kept_and_long_pause_is_shortened(clips):
    # These excerpts contain no pauses.
    first = clips[0][: round(1.75 * SAMPLE_RATE)]
    second = clips[1][round(0.15 * SAMPLE_RATE) : round(0.9 * SAMPLE_RATE)]
    waveforms = [np.concatenate([first, generate_noise(pause), second]) for pause in (0, 0.2, 5)]
    (without_pause, with_short_pause, with_long_pause), _ = measure_preprocessed(waveforms)
    assert with_short_pause == pytest.approx(without_pause + 0.2, abs=0.07)
    assert with_short_pause < with_long_pause < without_pause + 0.6


def test_trimming_and_normalization_can_be_disabled_separately(clips):
    waveform = np.concatenate([generate_noise(2), clips[0] / 10])
    original_duration, original_level = len(waveform) / SAMPLE_RATE, waveform.std()

    untrimmed = measure_preprocessed([waveform], trim_pauses=False).ravel()
    np.testing.assert_allclose(untrimmed, [original_duration, 0.05], rtol=0.01)
    unprocessed = measure_preprocessed([waveform], trim_pauses=False, normalize_level=False).ravel()
    np.testing.assert_allclose(unprocessed, [original_duration, original_level], rtol=1e-5)
    duration, level = measure_preprocessed([waveform], normalize_level=False).ravel()
    assert duration < original_duration - 1.7
    assert level == pytest.approx(clips[0].std() / 10, rel=0.1)


def test_clips_without_speech_are_untrimmed_and_counted(clips, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("affectnet"), "handlers", [caplog.handler])
    waveforms = [clips[0], generate_noise(1), np.zeros(SAMPLE_RATE), make_tone(seconds=0.001)]
    with caplog.at_level("INFO", "affectnet"):
        durations, levels = measure_preprocessed(waveforms)
    assert durations[1:].tolist() == pytest.approx([1, 1, 0.001])
    assert levels[2] == 0
    assert re.search(r"3 of 4 clips.*'audio'", caplog.text)


@given(st.lists(st.booleans(), min_size=1, max_size=80))
def test_select_frames_keeps_margins_around_speech(speech):
    speech_indices = np.flatnonzero(speech)

    def is_selected(index):
        if not speech_indices.size:
            return True
        return speech_indices[0] - 3 <= index <= speech_indices[-1] + 3 and abs(speech_indices - index).min() <= 8

    assert select_frames(torch.tensor(speech)).tolist() == [is_selected(index) for index in range(len(speech))]


@pytest.mark.slow
def test_second_run_decodes_no_audio(project, monkeypatch):
    project.add_audio()
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    expected = project.fit("first").results
    monkeypatch.setattr("affectnet.io.audio.clips.Clip.load", lambda _: pytest.fail("A clip was decoded again."))
    assert project.fit("second").results.equals(expected)


@pytest.mark.slow
def test_checkpoint_restores_disabled_preprocessing(project):
    project.add_audio()
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    raw_run = project.fit("raw", "--data.trim_pauses", "false", "--data.normalize_level", "false")
    test_run = project.run("test", "tested", "--ckpt_path", raw_run.checkpoint)
    assert test_run.get_score("ccc") == raw_run.get_score("ccc") != project.fit("default").get_score("ccc")


@pytest.mark.slow
def test_config_from_before_preprocessing_reproduces_results():
    shutil.copytree(ROOT / "tests/stored/0.3.0", "old")
    options = ["--data.manifest", "old/manifest.csv", "--data.cache_dir", "old/cache", "--trainer.accelerator", "cpu"]
    main(["fit", "--config", "old/run/config.yaml", *options, "--out", "again", "--report", "false"])
    actual, expected = affectnet.Run("again").results, affectnet.Run("old/run").results
    np.testing.assert_allclose(actual["value"], expected["value"], atol=1e-4)
