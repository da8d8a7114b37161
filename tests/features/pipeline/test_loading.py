"""A command decodes each recording once, however many passes read it, and in bounded memory."""

import gc
import tracemalloc
from collections import Counter
from pathlib import Path
from weakref import WeakSet

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from custom_components import Loudness
from helpers import make_component
from pandas.testing import assert_frame_equal

from affectnet.cli import main
from affectnet.data.datamodule import AffectData
from affectnet.features.pipeline.loading import iterate_waveforms
from affectnet.io.audio import spool
from affectnet.io.audio.decoding import SAMPLE_RATE


@pytest.fixture
def project(project):
    gc.collect()  # A corpus of an earlier test would keep its spool alive.
    project.rows = project.rows[:44].copy()
    project.add_audio()
    project.data["features"] = {
        "first": make_component("custom_components.Loudness"),
        "second": make_component("custom_components.Loudness", scale=2.0),
    }
    return project


@pytest.fixture
def pop_decode_counts(tmp_path, monkeypatch):
    """Return a function that gives the number of times each file was opened since its last call, in any process."""
    log_path, open_container = tmp_path / "decodes.log", av.open
    log_path.touch()

    def open_and_log(path, *args, **kwargs):
        with log_path.open("a") as log:
            log.write(f"{Path(path).name}\n")
        return open_container(path, *args, **kwargs)

    def pop_counts():
        counts = Counter(log_path.read_text().split())
        log_path.write_text("")
        return counts

    monkeypatch.setattr(av, "open", open_and_log)
    return pop_counts


def count_once(project):
    return dict.fromkeys((Path(path).name for path in project.rows["audio"]), 1)


def use_segments(project, seconds_per_row, seed=0):
    """Make all rows consecutive segments of one recording of noise, and return its samples."""
    samples = np.random.default_rng(seed).uniform(-1, 1, SAMPLE_RATE * seconds_per_row * len(project.rows))
    soundfile.write(project.directory / "long.wav", samples, SAMPLE_RATE, "FLOAT")
    starts = seconds_per_row * project.rows.index
    project.rows = project.rows.assign(audio="long.wav", start=starts, end=starts + seconds_per_row)
    return samples.astype(np.float32)


def read_features(directory):
    return pd.concat([pd.read_parquet(path) for path in sorted(directory.rglob("*.parquet"))], axis=1)


@pytest.mark.parametrize("thread_count", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_extract_decodes_once_when_cold_and_never_when_warm(project, pop_decode_counts, monkeypatch, thread_count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr("affectnet.io.audio.recordings.FILES_PER_WORKER", 20)
    project.export("cold")
    assert pop_decode_counts() == count_once(project)

    # Like a new process, each further run starts with an empty spool.
    monkeypatch.setattr(spool, "_live_spools", WeakSet())
    project.export("warm")
    assert not pop_decode_counts()

    # The recordings need no check, but the VAD and both features read them.
    project.export("new_vad", "--data.vad", "silero")
    assert pop_decode_counts() == count_once(project)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "has_segments"), [("fit", True), ("ablate", False)])
def test_training_decodes_once(project, pop_decode_counts, command, has_segments):
    if has_segments:
        use_segments(project, 2)
    project.data["augment"] = {"copies": 1, "noise": [10, 20]}
    project.run(command, "run")
    assert pop_decode_counts() == count_once(project)


@pytest.mark.slow
def test_predict_decodes_once(project, pop_decode_counts):
    checkpoint = project.fit().checkpoint
    use_segments(project, 2, seed=1)
    pop_decode_counts()
    main(["predict", "--ckpt_path", str(checkpoint), "--trust", "--input", "long.wav", "--out", "predictions.csv"])
    assert pd.read_csv("predictions.csv")["valence"].count() > 1
    assert pop_decode_counts() == {"long.wav": 1}


@pytest.mark.slow
def test_full_spool_costs_one_decode_for_each_pass_and_changes_no_feature(project, pop_decode_counts, monkeypatch):
    use_segments(project, 1, seed=2)
    expected = read_features(project.export("unlimited"))
    pop_decode_counts()
    monkeypatch.setattr(spool, "_live_spools", WeakSet())
    monkeypatch.setattr(spool, "MAX_SPOOL_BYTES", 1 << 20)
    assert_frame_equal(read_features(project.export("limited", "--data.cache_dir", "other")), expected)
    assert pop_decode_counts() == {"long.wav": 2}  # The check, and one decode that all later passes share.


@pytest.mark.slow
def test_memory_does_not_grow_with_the_recording(project):
    project.export("imports")
    recording_bytes = use_segments(project, 30).nbytes
    tracemalloc.start()
    try:
        project.export()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < recording_bytes / 3


def test_iterate_waveforms_yields_the_samples_of_the_requested_rows(project):
    samples = use_segments(project, 3)
    project.write_arguments("extract")
    column = AffectData("manifest.csv", features={"loud": Loudness()}).load_corpus().inputs.columns["audio"]
    waveforms = dict(iterate_waveforms(column, range(1, 44), torch.device("cpu")))
    assert sorted(waveforms) == list(range(1, 44))
    np.testing.assert_array_equal([waveforms[row] for row in range(1, 44)], samples.reshape(44, -1)[1:])
