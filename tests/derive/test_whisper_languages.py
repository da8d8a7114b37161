"""Language identification from all clips of a speaker or recording."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import RAW_AUDIO, apply_step, make_component, make_tone

from affectnet import AffectData, Predictor
from affectnet.derive import Whisper
from affectnet.derive.whisper.languages import decide_languages
from affectnet.derive.whisper.step import Transcript
from affectnet.features import TextEncoder
from affectnet.inference import scoring
from affectnet.io.audio.decoding import decode_audio

# Probabilities of Polish, Russian and German.
CODES = ("pl", "ru", "de")
POLISH, MISDETECTED, GERMAN = (0.95, 0.045, 0.005), (0.2, 0.79, 0.01), (0.002, 0.002, 0.996)
CONFIDENTLY_MISDETECTED, RUSSIAN = (0.01, 0.985, 0.005), (0.005, 0.99, 0.005)
NOISY_POLISH = [POLISH] * 15 + [MISDETECTED] * 4 + [CONFIDENTLY_MISDETECTED]


@pytest.mark.parametrize(
    ("probabilities", "groups", "expected"),
    [
        (NOISY_POLISH, [0] * 20, [0] * 20),
        (NOISY_POLISH, range(20), [0] * 20),
        (NOISY_POLISH, [0] * 16 + [1] * 3 + [0], [0] * 20),
        (NOISY_POLISH + [GERMAN] * 6, [0] * 26, [0] * 20 + [2] * 6),
        (NOISY_POLISH + [GERMAN] * 6, range(26), [0] * 20 + [2] * 6),
        (NOISY_POLISH + [RUSSIAN] * 5, [0] * 20 + [1] * 5, [0] * 20 + [1] * 5),
        ([POLISH, GERMAN], [0, 1], [0, 2]),
        ([GERMAN, (1, 1, 1)], [0, 0], [2, 2]),
    ],
    ids=[
        "one speaker",
        "no speakers",
        "speaker with few clips",
        "bilingual speaker",
        "bilingual corpus without speakers",
        "speakers of similar languages",
        "two files",
        "clip without evidence",
    ],
)
def test_decide_languages(probabilities, groups, expected):
    decisions = decide_languages(np.log(probabilities), np.zeros(len(probabilities)), np.array(groups))
    assert decisions.tolist() == expected


def test_each_corpus_is_decided_separately():
    scores, corpora = np.log([POLISH] * 8 + [MISDETECTED] * 2), np.array([0] * 8 + [1] * 2)
    assert decide_languages(scores, corpora, np.arange(10)).tolist() == corpora.tolist()


@pytest.fixture
def requested_languages(monkeypatch):
    """Mock Whisper to return the language code as the transcript, and return the log of requested languages.

    The mock detects Polish in a clip whose peak is below 0.3 and, with less confidence, Russian in any other.
    """
    calls = []

    def transcribe(self, inputs, languages):
        calls.extend(languages)
        for waveform, language in zip(inputs, languages, strict=True):
            probabilities = POLISH if np.abs(waveform).max() < 0.3 else MISDETECTED
            detected = CODES[np.argmax(probabilities)]
            yield Transcript(language or detected, detected, dict(zip(CODES, np.log(probabilities), strict=True)))

    monkeypatch.setattr(Whisper, "transcribe", transcribe)
    monkeypatch.setattr(Whisper, "load", lambda *_: None)
    monkeypatch.setattr(Whisper, "unload", lambda *_: None)
    return calls


@pytest.fixture
def speech_project(project, tiny):
    """Return a project with 44 clips, of which every fourth is misdetected."""
    project.rows = project.rows[:44].drop(columns="text").assign(audio=[f"{index}.wav" for index in range(44)])
    for index, path in enumerate(project.rows["audio"]):
        soundfile.write(path, make_tone(200 + 9 * index, 0.2 + index / 500) * (0.5 if index % 4 else 1), 16_000)
    project.data |= RAW_AUDIO | {"derive": {"asr": make_component("Whisper", model=tiny("transcriber"))}}
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"), input="asr")}
    project.config["model"] = {"class_path": "LinearProbe"}
    return project


def read_transcripts(directory):
    return pd.read_parquet(directory / "derived.parquet")["asr"].tolist()


def test_cached_transcripts_do_not_depend_on_earlier_runs(speech_project, requested_languages):
    speech_project.data |= {"features": {}, "targets": []}
    all_rows = speech_project.rows
    for name, rows, expected, expected_calls in [
        ("misdetected", all_rows[::4], ["ru"] * 11, [None] * 11),
        ("all", all_rows, ["pl"] * 44, [None] * 33 + ["pl"] * 11),
        ("misdetected_again", all_rows[::4], ["ru"] * 11, []),
        ("all_again", all_rows, ["pl"] * 44, []),
    ]:
        requested_languages.clear()
        speech_project.rows = rows
        assert read_transcripts(speech_project.export(name)) == expected
        assert requested_languages == expected_calls


def test_auto_detects_each_clip(speech_project, requested_languages):
    speech_project.data["derive"]["asr"]["init_args"]["language"] = "auto"
    speech_project.data |= {"features": {}, "targets": []}
    assert read_transcripts(speech_project.export()) == ["ru", "pl", "pl", "pl"] * 11


def test_augmented_copies_use_language_of_source_clip(speech_project, requested_languages, tiny):
    features, steps = {"words": TextEncoder(tiny("bert"), input="asr")}, {"asr": Whisper(tiny("transcriber"))}
    data = AffectData(speech_project.rows, ["valence"], features, derive=steps, augment={"copies": 1}, **RAW_AUDIO)
    assert len(data.extract_features().source.read_rows(np.arange(88)).round(decimals=3).unique(dim=0)) == 1
    assert requested_languages[:55] == [None] * 44 + ["pl"] * 11
    assert set(requested_languages[55:]) == {"pl"}


@pytest.mark.slow
def test_fit_reports_language_counts_and_predict_decides_across_batches(
    speech_project, requested_languages, monkeypatch
):
    run = speech_project.fit()
    assert run.provenance["languages"] == {"asr": {"pl": 44}}
    waveform = np.concatenate([make_tone(200 + index, 1) * (1 if index < 2 else 0.5) for index in range(8)])
    soundfile.write("long.wav", waveform, 16_000)
    for batch_size in (2, 256):
        monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", batch_size)
        requested_languages.clear()
        assert Predictor(run.checkpoint).predict("long.wav", window=1)["asr"].tolist() == ["pl"] * 8
        assert requested_languages == [None] * 8 + ["pl"] * 2


@pytest.mark.slow
def test_decided_language_matches_explicit_language_on_nemo(project, corpora):
    rows = pd.read_csv(corpora / "nemo/manifest.csv")[::140]
    paths = [str(corpora / "nemo" / path) for path in rows["audio"]]
    project.rows = pd.DataFrame({"audio": paths})
    arguments = {"model": "openai/whisper-tiny", "precision": "full"}
    project.data |= {"features": {}, "targets": [], "derive": {"asr": make_component("Whisper", **arguments)}}
    clips = [decode_audio(corpora / path) for path in paths]
    expected = apply_step(Whisper(language="pl", **arguments), clips)
    assert apply_step(Whisper(language="auto", **arguments), clips) != expected
    assert read_transcripts(project.export()) == expected
