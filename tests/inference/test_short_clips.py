"""Clips with much less speech than the training clips are discounted, or not scored."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from custom_components import Loudness
from helpers import RAW_AUDIO, make_rows, make_tone

import affectnet
from affectnet import AffectData, LinearProbe, Predictor
from affectnet.cli import main
from affectnet.features import Context

SAMPLE_RATE = 16_000


def fit_checkpoint(directory, rows, features=None, **settings):
    targets = ["emotion", "valence"]
    features = features or {"loud": Loudness()}
    data = AffectData(rows, targets, features, folds=2, seeds=1, cache_dir=directory / "cache", **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())  # A fit stores its seed there.
        patch.chdir(directory)  # Loudness writes a log to the working directory.
        run = affectnet.fit(data, LinearProbe(clip_ratings=False), out=directory / "run", report=False)
    return run.path / "model.ckpt"


def write_tones(directory, durations):
    """Write a tone of each duration, whose level follows the valence."""
    rows = make_rows(len(durations), speaker_count=4).assign(emotion=lambda rows: pd.qcut(rows["a"], 3, list("xyz")))
    rows["audio"] = [str(directory / f"{name}.wav") for name in rows["id"]]
    for path, seconds, value in zip(rows["audio"], durations, rows["a"], strict=True):
        soundfile.write(path, make_tone(300 + 20 * value, seconds) * (1 + value / 5), SAMPLE_RATE, "FLOAT")
    return rows


def predict_tones(checkpoint, durations):
    clips = [make_tone(300, seconds) for seconds in durations]
    return Predictor(checkpoint, trust=True).predict(clips, sample_rate=SAMPLE_RATE)


@pytest.fixture(scope="module")
def tone_checkpoint(tmp_path_factory):
    """A model whose training clips all last 2 s."""
    directory = tmp_path_factory.mktemp("tones")
    return fit_checkpoint(directory, write_tones(directory, [2.0] * 40), **RAW_AUDIO)


@pytest.fixture(scope="module")
def speech_checkpoint(corpora, tmp_path_factory):
    paths = sorted((corpora / "emodb/wav").glob("??a05[WN]*.wav"))
    rows = pd.DataFrame({"audio": paths, "speaker": [path.name[:2] for path in paths]})
    rows = rows.assign(emotion=[path.name[5] for path in paths], valence=np.linspace(1, 9, len(paths)))
    return fit_checkpoint(tmp_path_factory.mktemp("speech"), rows)


@pytest.fixture
def sentence(corpora):
    return soundfile.read(corpora / "emodb/wav/03a05Nd.wav")[0]


def test_short_clips_are_discounted_and_very_short_clip_is_not_scored(tone_checkpoint):
    table = predict_tones(tone_checkpoint, [2.0, 1.8, 1.35, 0.5, 0.45])
    assert (table["error"] == "").tolist() == [True, True, True, True, False]
    assert table.filter(regex="^emotion|^valence").iloc[-1].isna().all()
    scored = table[:4]
    ratios = np.array([1, 1, 0.75, 0.5 / 1.8])  # To the minimum undiscounted duration.
    probabilities = scored.filter(like="_prob_").to_numpy()
    widths = scored["valence_high"] - scored["valence_low"]
    np.testing.assert_allclose(probabilities, 1 / 3 + np.outer(ratios**1.5, probabilities[0] - 1 / 3), atol=1e-4)
    np.testing.assert_allclose(widths, widths[0] / np.sqrt(ratios))
    np.testing.assert_allclose(scored["valence"], scored["valence"][0], atol=1e-2)
    assert scored["emotion"].nunique() == 1


@pytest.mark.slow
def test_short_clip_is_not_discounted_if_training_had_short_clips(tmp_path):
    checkpoint = fit_checkpoint(tmp_path, write_tones(tmp_path, [0.25] * 4 + [2.0] * 36), **RAW_AUDIO)
    table = predict_tones(checkpoint, [0.25, 2.0])
    short_width, long_width = table["valence_high"] - table["valence_low"]
    assert table["emotion"].notna().all()
    assert short_width == pytest.approx(long_width)


def test_export_and_format_5_checkpoint_apply_short_clip_rule(tone_checkpoint):
    checkpoint = torch.load(tone_checkpoint)
    checkpoint["affectnet"]["format"] = 5
    del checkpoint["AffectData"]["short_speech_seconds"]
    torch.save(checkpoint, "old.ckpt")
    expected = predict_tones(tone_checkpoint, [1.2, 0.25]).filter(regex="^emotion|^error")
    for model_path in ("old.ckpt", affectnet.export(tone_checkpoint, "export", trust=True)):
        pd.testing.assert_frame_equal(predict_tones(model_path, [1.2, 0.25])[list(expected)], expected)


@pytest.mark.slow
def test_unscored_turn_is_context_for_next_turn(tmp_path):
    rows = write_tones(tmp_path, [2.0] * 40).assign(dialogue=np.arange(40) % 4, turn=np.arange(40) // 4)
    features = {"loud": Loudness(), "before": Context("loud")}
    predictor = Predictor(fit_checkpoint(tmp_path, rows, features, **RAW_AUDIO), trust=True)
    soundfile.write("tone.wav", make_tone(300, 2), SAMPLE_RATE)
    turns = pd.DataFrame({"audio": "tone.wav", "start": 0, "end": 2, "speaker": "a", "dialogue": "d", "turn": [1, 2]})
    first_rating, second_rating = predictor.predict(turns)["valence"]
    after_fragment = predictor.predict(turns.assign(end=[0.25, 2]))["valence"]
    assert first_rating != pytest.approx(second_rating, abs=0.01)
    np.testing.assert_allclose(after_fragment, [np.nan, second_rating], atol=0.01)


def test_surrounding_silence_does_not_count_as_speech(speech_checkpoint, sentence):
    fragment = sentence[8000:12_000]
    sparse = np.concatenate([sentence[8000:16_000], np.zeros(5 * SAMPLE_RATE), fragment])
    clips = [sentence, fragment, np.pad(fragment, 2 * SAMPLE_RATE), sparse]
    table = Predictor(speech_checkpoint, trust=True).predict(clips, sample_rate=SAMPLE_RATE)
    assert table["emotion"].notna().tolist()[:3] == (table["error"] == "").tolist()[:3] == [True, False, False]
    widths = table["valence_high"] - table["valence_low"]
    assert widths[3] > 1.1 * widths[0]


def test_short_file_fails_command_but_short_utterance_does_not(speech_checkpoint, sentence):
    fragment, pause = sentence[8000:12_000], np.zeros(6 * SAMPLE_RATE)
    Path("input").mkdir()
    soundfile.write("input/long.wav", np.concatenate([sentence, pause, fragment, pause, sentence]), SAMPLE_RATE)
    command = ["predict", f"--ckpt_path={speech_checkpoint}", "--input=input", "--out=out.csv", "--trust"]
    main(command)
    table = pd.read_csv("out.csv")
    assert table["error"].notna().tolist() == table["emotion"].isna().tolist() == [False, True, False]
    assert table["start"][1] == pytest.approx(len(sentence) / SAMPLE_RATE + 6, abs=0.4)
    soundfile.write("input/short.wav", fragment, SAMPLE_RATE)
    with pytest.raises(SystemExit) as exit_info:
        main([*command, "--overwrite"])
    assert exit_info.value.code == 1


def test_windows_below_minimum_duration_are_not_scored(tone_checkpoint):
    predictor, recording = Predictor(tone_checkpoint, trust=True), make_tone(300, 4.25)
    assert predictor.predict(recording, sample_rate=SAMPLE_RATE, window=0.4)["emotion"].isna().all()
    assert predictor.predict(recording, sample_rate=SAMPLE_RATE, window=2)["emotion"].notna().tolist() == [True] * 3
