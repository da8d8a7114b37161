"""Segmentation and timelines, on real clips that are joined with pauses so that each utterance's times are known."""

import html
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import webvtt
from custom_components import Loudness
from helpers import Project, make_component, make_tone
from praatio import textgrid

from affectnet import AffectData, InputError, Predictor
from affectnet.cli import main
from affectnet.inference.segmentation import find_utterances

SAMPLE_RATE = 16_000
FRAME_SECONDS = 0.032
LABELS = {"W": 'an "angry" <b>one</b> & $x^$', "N": "ruhig --> süß"}
# Each EmoDB clip of talk.wav, with its gain and the duration in seconds of the pause after it.
TURNS = [("03a01Nc", 1, 2), ("08a02Wc", 0.1, 0.4), ("11a04Nd", 1, 61), ("14a07Wc", 0.05, 0.3), ("15a02Na", 0.5, 3)]


def fit_on_emodb(corpora, directory, features):
    """Fit on 40 rows, the first of which is the long recording training.wav, and return the checkpoint."""
    project = Project(directory)
    paths = sorted((corpora / "emodb/wav").glob("??a0[24][WN]*.wav"))[:40]
    project.rows = pd.DataFrame({"audio": paths, "speaker": [path.name[:2] for path in paths], "text": "good day"})
    project.rows["emotion"] = [LABELS[path.name[5]] for path in paths]
    project.rows["valence"] = np.linspace(1, 9, len(paths))
    soundfile.write(directory / "training.wav", np.tile(soundfile.read(paths[0])[0], 9), SAMPLE_RATE)
    project.rows.loc[0, "audio"] = directory / "training.wav"
    project.data |= {"targets": ["emotion", "valence"], "folds": 2, "features": features, "cache_dir": str(directory)}
    return project.fit().checkpoint


def run_predict_command(checkpoint, source, *options):
    main(["predict", f"--ckpt_path={checkpoint}", f"--input={source}", "--out=new.parquet", *options])
    return pd.read_parquet("new.parquet")


def read_tier(path, tier_name):
    grid = textgrid.openTextgrid(path, includeEmptyIntervals=False, reportingMode="error")
    return grid.getTier(tier_name).entries


def get_times(intervals):
    return [(interval.start, interval.end) for interval in intervals]


@pytest.fixture(scope="module")
def checkpoint(corpora, tiny, tmp_path_factory):
    features = {"voice": make_component("SpeechEncoder", model=tiny("whisper"))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())  # A fit stores its seed there.
        return fit_on_emodb(corpora, tmp_path_factory.mktemp("speech"), features)


@pytest.fixture
def sentence(corpora):
    return soundfile.read(corpora / "emodb/wav/03a01Nc.wav")[0]


@pytest.fixture
def turn_times(corpora):
    """Write talk.wav, and return the start and end of each turn in seconds [turns, 2]."""
    rng = np.random.default_rng(0)
    parts = []
    for clip_name, gain, pause_seconds in TURNS:
        parts.append(gain * soundfile.read(corpora / f"emodb/wav/{clip_name}.wav")[0])
        parts.append(rng.normal(0, 1e-4, int(pause_seconds * SAMPLE_RATE)))
    soundfile.write("talk.wav", np.concatenate(parts), SAMPLE_RATE, "FLOAT")
    return np.cumsum([0, *map(len, parts)])[:-1].reshape(-1, 2) / SAMPLE_RATE


def test_utterances_match_turns_and_equal_separate_clips(checkpoint, turn_times):
    table = run_predict_command(checkpoint, "talk.wav")
    np.testing.assert_allclose(table[["start", "end"]], turn_times, atol=0.35)
    assert (table["id"] == "talk.wav").all()
    waveform = soundfile.read("talk.wav")[0]
    clips = [waveform[round(row.start * SAMPLE_RATE) : round(row.end * SAMPLE_RATE)] for row in table.itertuples()]
    expected = Predictor(checkpoint).predict(clips, sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(table["valence"], expected["valence"], atol=1e-3)


@pytest.mark.usefixtures("turn_times")
def test_whole_option_disables_segmentation(checkpoint):
    assert len(run_predict_command(checkpoint, "talk.wav", "--whole")) == 1
    with pytest.raises(InputError, match=r"--whole.*--window"):
        Predictor(checkpoint).predict("talk.wav", whole=True, window=2)


def test_training_manifest_is_not_segmented(checkpoint):
    predictor, project_directory = Predictor(checkpoint), checkpoint.parents[1]
    assert len(predictor.predict(project_directory / "manifest.csv")) == 40
    assert len(predictor.predict(project_directory / "training.wav")) > 1


@pytest.mark.usefixtures("turn_times")
def test_row_with_start_and_end_is_not_segmented(checkpoint):
    rows = pd.DataFrame({"id": ["timed", "untimed"], "audio": "talk.wav", "start": [0, None], "end": [70, None]})
    table = Predictor(checkpoint).predict(rows)
    assert table["id"].tolist() == ["timed", *["untimed"] * 5]
    assert table[["start", "end"]].iloc[0].tolist() == [0, 70]


@pytest.mark.usefixtures("turn_times")
def test_checkpoint_without_clip_durations_does_not_segment(checkpoint):
    content = torch.load(checkpoint)
    content["AffectData"]["clip_seconds"] = []
    torch.save(content, "old.ckpt")
    assert len(Predictor("old.ckpt").predict("talk.wav")) == 1


@pytest.mark.usefixtures("turn_times")
def test_silence_and_noise_keep_their_rows_without_predictions(checkpoint):
    long_noise = np.random.default_rng(0).normal(0, 0.1, 20 * SAMPLE_RATE)
    short_clips = [np.zeros(SAMPLE_RATE), long_noise[:SAMPLE_RATE]]
    predictor = Predictor(checkpoint)
    sources = [*short_clips, np.zeros(20 * SAMPLE_RATE), "talk.wav", "absent.wav", long_noise]
    table = predictor.predict(sources, sample_rate=SAMPLE_RATE)
    assert table["id"].tolist() == ["0", "1", "2", *["talk.wav"] * 5, "absent.wav", "5"]
    assert table["error"].str.contains("no speech").tolist() == [True] * 3 + [False] * 6 + [True]
    assert table.filter(regex="^emotion|^valence")[table["error"] != ""].isna().all(axis=None)

    table_without_predictions = predictor.predict([*short_clips, "absent.wav"], sample_rate=SAMPLE_RATE)
    assert list(table_without_predictions) == list(table.drop(columns=["start", "end"]))


def test_silent_windows_get_no_prediction_and_do_not_fail_the_command(checkpoint, turn_times):
    table = run_predict_command(checkpoint, "talk.wav", "--window=4", "--hop=2", "--timeline=talk.TextGrid")
    starts, ends = table[["start"]].to_numpy(), table[["end"]].to_numpy()
    speech_seconds = (turn_times[:, 1].clip(max=ends) - turn_times[:, 0].clip(min=starts)).clip(0).sum(1)
    assert (table["start"][:-1] == 2 * np.arange(len(table) - 1)).all()
    assert table["valence"][speech_seconds > 1].notna().all()
    assert table["error"][speech_seconds == 0].str.contains("no speech").all()
    assert table["valence"][speech_seconds == 0].isna().all()
    intervals = read_tier("talk.TextGrid", "emotion")
    assert [interval.label for interval in intervals] == table["emotion"].dropna().tolist()
    assert get_times(intervals[:2]) == [(0, 3), (3, 5)]


def test_window_with_only_edge_of_speech_gets_no_prediction(checkpoint, sentence):
    waveform = np.pad(sentence, (round(3.4 * SAMPLE_RATE), 8 * SAMPLE_RATE))
    table = Predictor(checkpoint).predict(waveform, sample_rate=SAMPLE_RATE, window=4, hop=2)
    assert (table["error"] == "").tolist()[:2] == [False, True]
    assert "too little" in table["error"][0]


@pytest.mark.usefixtures("turn_times")
@pytest.mark.slow
def test_text_input_prevents_segmentation_unless_transcribed(corpora, tiny, tmp_path, capsys):
    features = {
        "words": make_component("TextEncoder", model=tiny("bert")),
        "loud": make_component("custom_components.Loudness"),
    }
    predictor = Predictor(fit_on_emodb(corpora, tmp_path, features), trust=True)
    text = 'a "b"\n\n00:01.000 --> 00:02.000 <i>c'
    capsys.readouterr()
    assert len(predictor.predict("talk.wav", texts=text, timeline=["whole.vtt", "whole.TextGrid"])) == 1
    warning = capsys.readouterr().err
    assert "'text'" in warning
    assert "--transcribe" in warning
    (cue,) = webvtt.read("whole.vtt")
    (interval,) = read_tier("whole.TextGrid", "text")
    assert html.unescape(cue.lines[1]) == interval.label == " ".join(text.split())

    table = predictor.predict("talk.wav", transcribe="openai/whisper-tiny", language="de", timeline="segmented.vtt")
    assert "liegt" in table["text"][0]
    assert "Stunden" in table["text"][3]
    assert [html.unescape(cue.lines[1]) for cue in webvtt.read("segmented.vtt")] == table["text"].tolist()


@pytest.mark.slow
def test_transcribe_adds_transcript_for_audio_model(checkpoint, sentence):
    predictor = Predictor(checkpoint)
    table = predictor.predict(sentence, sample_rate=SAMPLE_RATE, transcribe="openai/whisper-tiny", language="de")
    assert "Lappen" in table["text"].item()


@pytest.mark.slow
def test_text_model_segments_transcribed_recording(corpora, tiny, tmp_path, sentence):
    predictor = Predictor(fit_on_emodb(corpora, tmp_path, {"words": make_component("TextEncoder", model=tiny("bert"))}))
    waveform = np.tile(np.pad(sentence, (0, 10 * SAMPLE_RATE)), 2)
    table = predictor.predict(waveform, sample_rate=SAMPLE_RATE, transcribe="openai/whisper-tiny", language="de")
    assert len(table) == 2


@pytest.mark.slow
def test_non_speech_model_covers_whole_recording(project):
    project.add_audio()
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    table = Predictor(project.fit().checkpoint, trust=True).predict(make_tone(seconds=12), sample_rate=SAMPLE_RATE)
    assert [*table["start"], 12] == [0, *table["end"]]
    assert len(table) > 6
    assert table["valence"].notna().all()


@pytest.mark.parametrize("median_seconds", [2, 8, 30])
@pytest.mark.parametrize("pause_frames", [0, 3])
def test_utterance_durations_follow_training_clips(median_seconds, pause_frames):
    levels = np.random.default_rng(0).uniform(size=20_000)
    is_speech = np.arange(20_000) % 40 < 40 - pause_frames
    spans = find_utterances(is_speech, levels, [median_seconds / 2, median_seconds, median_seconds * 2])
    durations = np.diff(spans) * FRAME_SECONDS
    assert np.median(durations) > median_seconds / 2
    assert durations.max() < median_seconds * 2.5
    assert (spans[1:, 0] == spans[:-1, 1]).all()


def test_clip_duration_quantiles_ignore_surrounding_silence(corpora):
    paths = sorted((corpora / "emodb/wav").glob("??a02N*.wav"))[:6]
    rows = pd.DataFrame({"audio": [path.name for path in paths], "valence": np.linspace(0, 1, 6)})

    def compute_quantiles(padding_samples):
        for path in paths:
            soundfile.write(path.name, np.pad(soundfile.read(path)[0], padding_samples), SAMPLE_RATE)
        return AffectData(rows, ["valence"], {"x": Loudness()}).extract_features().description["clip_seconds"]

    np.testing.assert_allclose(compute_quantiles(0), compute_quantiles(2 * SAMPLE_RATE), atol=0.3)


@pytest.mark.usefixtures("turn_times")
def test_timelines_match_table_and_escape_labels(checkpoint):
    options = ["--timeline", "talk.TextGrid", "talk.vtt", "talk.svg", "--timeline", "talk.png"]
    table = run_predict_command(checkpoint, "talk.wav", *options)
    times = table[["start", "end"]].to_numpy()

    labels, ratings = read_tier("talk.TextGrid", "emotion"), read_tier("talk.TextGrid", "valence")
    np.testing.assert_allclose(get_times(labels), times)
    assert [interval.label for interval in labels] == table["emotion"].tolist()
    np.testing.assert_allclose([float(interval.label) for interval in ratings], table["valence"], atol=1e-3)
    duration = soundfile.info("talk.wav").duration
    assert textgrid.openTextgrid("talk.TextGrid", True).maxTimestamp == pytest.approx(duration)

    cues = webvtt.read("talk.vtt")
    cue_times = [pd.to_timedelta([cue.start, cue.end]).total_seconds() for cue in cues]
    np.testing.assert_allclose(cue_times, times, atol=1e-3)
    for cue, label in zip(cues, table["emotion"], strict=True):
        assert html.unescape(cue.text).startswith(f"emotion: {label}, valence: ")

    assert {*LABELS.values(), "talk"} < set(ElementTree.parse("talk.svg").getroot().itertext())
    assert Path("talk.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def input_directory(sentence):
    """A directory with three recordings of the same stem, the last of which is silent."""
    Path("input/nested").mkdir(parents=True)
    for name, waveform in {"a.wav": sentence, "a.flac": sentence, "nested/a.wav": 0 * sentence}.items():
        soundfile.write(f"input/{name}", waveform, SAMPLE_RATE)
    return "input"


def test_each_recording_gets_own_timeline_files(checkpoint, input_directory):
    Predictor(checkpoint).predict(input_directory, timeline=["out/{name}.vtt", "out/{name}.pdf", "out/{name}.TextGrid"])
    cue_counts = {path.as_posix(): len(webvtt.read(path)) for path in Path("out").rglob("*.vtt")}
    assert cue_counts == {"out/a.wav.vtt": 1, "out/a.flac.vtt": 1, "out/nested/a.vtt": 0}


def test_existing_timeline_is_replaced_only_with_overwrite(checkpoint, input_directory):
    predictor, path = Predictor(checkpoint), Path("out/nested/a.vtt")
    path.parent.mkdir(parents=True)
    path.write_text("edited")
    with pytest.raises(InputError, match=r"out/nested/a\.vtt.*--overwrite"):
        predictor.predict(input_directory, timeline="out/{name}.vtt")
    assert path.read_text() == "edited"
    predictor.predict(input_directory, timeline="out/{name}.vtt", overwrite=True)
    assert path.read_text() == "WEBVTT\n"


@pytest.mark.parametrize(
    ("timeline", "expected_pattern"),
    [
        ("out.vtt", r"--timeline.*\{name\}.*'out\.vtt'"),
        ("{name}.srt", r"--timeline.*'\{name\}\.srt'"),
        ("input/a.wav/{name}.vtt", r"input/a\.wav/.*--timeline"),
        ("{name}" + "a" * 300 + ".vtt", r"a{300}\.vtt.*--timeline"),
    ],
    ids=["no_placeholder", "unknown_suffix", "parent_is_file", "name_too_long"],
)
def test_invalid_timeline_path_is_rejected(checkpoint, input_directory, timeline, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        Predictor(checkpoint).predict(input_directory, timeline=timeline)


@pytest.mark.usefixtures("turn_times")
def test_overlapping_rows_get_separate_textgrid_tiers(checkpoint):
    rows = pd.DataFrame({"id": ["a", "b", "c"], "audio": "talk.wav", "start": [3.5, 0, 0.5], "end": [6, 2, 1.5]})
    Predictor(checkpoint).predict(rows, timeline="rows.TextGrid")
    assert get_times(read_tier("rows.TextGrid", "emotion")) == [(0, 2), (3.5, 6)]
    assert get_times(read_tier("rows.TextGrid", "emotion 2")) == [(0.5, 1.5)]
