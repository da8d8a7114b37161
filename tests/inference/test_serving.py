"""Repeated calls of one predictor: its models stay loaded, and it retains nothing of the recordings."""

import gc
import os
import sqlite3
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import assign_split, make_component, make_rows, make_tone, select_rows
from pandas.testing import assert_frame_equal

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.features import SpeechEncoder, TextEncoder
from affectnet.inference import scoring

SAMPLE_RATE = 16_000
BYTES_PER_SECOND = 4 * SAMPLE_RATE
CLIPS = [make_tone(200 + 25 * index, 0.3 + 0.05 * index) for index in range(8)]


@pytest.fixture
def project(project, tiny):
    project.rows = assign_split(make_rows(44), dev=False)
    project.add_audio()
    project.data |= {"folds": 2, "features": {"voice": make_component("SpeechEncoder", model=tiny("wav2vec2"))}}
    return project


def record_calls(monkeypatch, owner_class, method_name):
    """Return a list that receives the arguments of each call of the method."""
    calls = []
    method = getattr(owner_class, method_name)

    def record_call(self, *arguments):
        calls.append(arguments)
        return method(self, *arguments)

    monkeypatch.setattr(owner_class, method_name, record_call)
    return calls


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_encoder_is_loaded_once_for_all_threads_and_unloaded_with_predictor(project, monkeypatch, capsys):
    predictor = Predictor(project.fit().checkpoint)
    load_calls = record_calls(monkeypatch, SpeechEncoder, "load")
    unload_calls = record_calls(monkeypatch, SpeechEncoder, "unload")
    capsys.readouterr()
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda clip: predictor.predict(clip, sample_rate=SAMPLE_RATE), CLIPS * 3))
    assert "%|" not in capsys.readouterr().err  # No progress bar is shown for a single clip.
    expected = predictor.predict(CLIPS, sample_rate=SAMPLE_RATE)["valence"]
    np.testing.assert_allclose(pd.concat(tables)["valence"], np.tile(expected, 3), atol=1e-3)
    assert (len(load_calls), len(unload_calls)) == (1, 0)
    predictor = None
    gc.collect()
    assert len(unload_calls) == 1


def test_predictor_is_usable_after_keyboard_interrupt(project, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    predictor = Predictor(project.fit().checkpoint)
    expected = predictor.predict(CLIPS, sample_rate=SAMPLE_RATE)
    with monkeypatch.context() as patch:
        patch.setattr(SpeechEncoder, "extract", interrupt)
        with pytest.raises(KeyboardInterrupt):
            predictor.predict(CLIPS, sample_rate=SAMPLE_RATE)
    assert_frame_equal(predictor.predict(CLIPS, sample_rate=SAMPLE_RATE), expected)


def test_each_call_reports_its_truncated_texts(project, tiny, monkeypatch, capsys):
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"), max_tokens=8)}
    predictor = Predictor(project.fit().checkpoint)
    load_calls = record_calls(monkeypatch, TextEncoder, "load")
    for text, is_truncated in [("very " * 20, True), ("bad good", False), ("bad " * 20, True)]:
        capsys.readouterr()
        predictor.predict(texts=text)
        assert (": 1 texts" in capsys.readouterr().err) == is_truncated
    assert len(load_calls) == 1


@pytest.mark.slow
def test_predict_writes_no_file_without_cache_dir(project, tmp_path, monkeypatch):
    project.data |= {"derive": {"clean": make_component("SpectralGate")}, "cache_dir": "run-cache"}
    project.data["features"]["egemaps"] = make_component("OpenSmile", input="clean")
    run = project.fit()
    soundfile.write("new.wav", CLIPS[3], SAMPLE_RATE)
    command = ["predict", "--ckpt_path", str(run.checkpoint), "--input", "new.wav"]
    expected_files = read_all_files(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "nonexistent"))
    main(command)
    for predictor in (Predictor(run.checkpoint), affectnet.Run(run.directory).predictor):
        assert predictor.predict(["new.wav", CLIPS[5]], sample_rate=SAMPLE_RATE)["valence"].notna().all()
    assert read_all_files(tmp_path) == expected_files
    assert not Path(os.environ["AFFECTNET_CACHE"]).exists()

    main([*command, "--cache_dir", "predict-cache"])
    with closing(sqlite3.connect("predict-cache/cache-v1.sqlite")) as database:
        assert {"OpenSmile", "SpectralGate"} < {step for (step,) in database.execute("SELECT step FROM entries")}


def test_default_cache_is_read_and_ignored_if_corrupt(project, monkeypatch):
    run = project.fit()
    expected = select_rows(run.predictions, split="test", fold="all")
    load_calls = record_calls(monkeypatch, SpeechEncoder, "load")
    for expected_load_count in (0, 1):
        table = Predictor(run.checkpoint).predict("manifest.csv").set_index("id")
        np.testing.assert_allclose(table["valence"][expected["id"]], expected["prediction"].astype(float), atol=1e-3)
        assert len(load_calls) == expected_load_count
        Path("cache/cache-v1.sqlite").write_text("corrupt" * 100)


@pytest.mark.slow
def test_memory_does_not_grow_with_call_count_or_recording_duration(project, monkeypatch):
    project.data["derive"] = {"quiet": make_component("custom_components.HalveAmplitude")}
    project.data["features"] = {"loud": make_component("custom_components.Loudness", input="quiet")}
    predictor = Predictor(project.fit().checkpoint, trust=True)
    monkeypatch.setattr(scoring, "MAX_BATCH_SAMPLES", 10 * SAMPLE_RATE)
    rng = np.random.default_rng(0)
    soundfile.write("long.wav", rng.uniform(-0.5, 0.5, 240 * SAMPLE_RATE), SAMPLE_RATE)

    allocated_bytes = []
    tracemalloc.start()
    try:
        for _ in range(12):
            predictor.predict(rng.uniform(-0.5, 0.5, SAMPLE_RATE), sample_rate=SAMPLE_RATE)
            gc.collect()
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        gc.disable()  # Reference counting alone must free the large arrays.
        tracemalloc.reset_peak()
        assert len(predictor.predict("long.wav", window=5)) == 48
        peak_bytes = tracemalloc.get_traced_memory()[1] - allocated_bytes[-1]
    finally:
        gc.enable()
        tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[3] < BYTES_PER_SECOND
    assert peak_bytes < 240 * BYTES_PER_SECOND / 3


@pytest.mark.slow
def test_predictions_do_not_depend_on_batch_size_or_array_layout(project, monkeypatch):
    predictor = Predictor(project.fit().checkpoint)
    stereo = np.c_[make_tone(300, 7, 44_100), make_tone(500, 7, 44_100) / 3]
    soundfile.write("stereo.wav", stereo, 44_100, "FLOAT")
    expected = predictor.predict("stereo.wav", window=2, hop=0.5).loc[:, "start":]
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 3)
    for source in ("stereo.wav", stereo, stereo.T, stereo * 32768):
        table = predictor.predict(source, sample_rate=44_100, window=2, hop=0.5)
        assert_frame_equal(table.loc[:, "start":], expected, atol=1e-3)


def test_empty_and_nan_arrays_get_errors(project):
    table = Predictor(project.fit().checkpoint).predict([np.zeros(0), np.full(800, np.nan)], sample_rate=SAMPLE_RATE)
    assert table["error"].str.extract("(no samples|NaN)")[0].tolist() == ["no samples", "NaN"]
    assert table["valence"].isna().all()


@pytest.mark.slow
def test_training_audio_root_applies_only_to_training_rows(project, capsys):
    Path("corpus").mkdir()
    Path("wav").rename("corpus/wav")
    project.data["audio_root"] = "corpus"
    predictor = affectnet.Run(project.fit().directory).predictor
    expected = predictor.predict("manifest.csv")[:2]
    training_rows = pd.read_csv("manifest.csv").head(2)
    capsys.readouterr()
    assert_frame_equal(predictor.predict(training_rows), expected.astype({"speaker": int}))
    assert str(Path("corpus").absolute()) in capsys.readouterr().err

    new_rows = training_rows.assign(speaker="someone else")
    assert predictor.predict(new_rows)["error"].str.endswith("does not exist").all()
    assert "audio_root" in capsys.readouterr().err
    assert_frame_equal(predictor.predict(new_rows, audio_root="corpus"), expected.assign(speaker="someone else"))
    path_ratings = predictor.predict(list(new_rows["audio"]), audio_root="corpus")["valence"]
    np.testing.assert_allclose(path_ratings, expected["valence"])
    new_rows.to_csv("new.csv")
    main(["predict", "--ckpt_path=run/model.ckpt", "--input=new.csv", "--audio_root=corpus", "--out=out.csv"])
    np.testing.assert_allclose(pd.read_csv("out.csv")["valence"], expected["valence"])
    with pytest.raises(InputError, match=r"audio_root.*'nowhere'"):
        predictor.predict(new_rows, audio_root="nowhere")

    # A local file takes precedence over a training recording of the same name.
    Path("wav").mkdir()
    soundfile.write(training_rows["audio"][0], CLIPS[7], SAMPLE_RATE, "FLOAT")
    local_rating = predictor.predict(training_rows[["audio"]][:1])["valence"].item()
    assert local_rating == pytest.approx(predictor.predict(CLIPS[7], sample_rate=SAMPLE_RATE)["valence"].item())


@pytest.mark.slow
def test_subset_of_training_dataframe_uses_training_audio_root(project, tiny):
    rows = project.rows.assign(audio=project.rows["audio"].str.removeprefix("wav/"))
    features = {"voice": SpeechEncoder(tiny("wav2vec2"))}
    data = affectnet.AffectData(rows, targets=["valence"], features=features, audio_root="wav", seeds=1, folds=2)
    predictor = affectnet.fit(data, out="run", trainer={"max_epochs": 1, "accelerator": "cpu"}, report=False).predictor
    for subset in (rows.head(2), rows.head(2).drop(columns="valence")):
        assert_frame_equal(predictor.predict(subset), predictor.predict(rows)[:2])
