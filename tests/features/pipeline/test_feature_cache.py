"""Content-addressed caching of features: invalidation, recovery, concurrency and offline use."""

import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from custom_components import Loudness, pop_extracted_lengths
from helpers import RAW_AUDIO, ROOT, make_component, make_tone, run_train_script
from pandas.testing import assert_frame_equal

from affectnet.cli import main
from affectnet.data.datamodule import AffectData
from affectnet.errors import InputError
from affectnet.features import SpeechEncoder, TextEncoder

CACHE_FILE = "cache/cache-v1.sqlite"


@pytest.fixture
def project(project):
    project.add_audio()
    project.config["trainer"]["accelerator"] = "cpu"
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    return project


@pytest.fixture
def empty_hub(tmp_path):
    """Serve a hub without models on the loopback interface, and yield its ``environment`` and its ``requests``."""
    requests = []

    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        yield SimpleNamespace(environment=environment, requests=requests)
        server.shutdown()


def create_data(project, extractor, **settings):
    project.write_arguments("fit")
    return AffectData(project.directory / "manifest.csv", ["valence"], {"feature": extractor}, **settings)


def extract_matrix(project, extractor, **settings):
    data = create_data(project, extractor, **RAW_AUDIO | settings)
    return data.extract_features().source.read_rows(np.arange(len(project.rows))).numpy()


def test_modified_file_recomputes_only_its_row(project):
    original = extract_matrix(project, Loudness())
    assert len(pop_extracted_lengths()) == 121
    path = project.directory / project.rows["audio"][7]
    backup_path = shutil.copy2(path, project.directory / "backup")
    soundfile.write(path, soundfile.read(path)[0] / 2, 16_000)
    shutil.copystat(backup_path, path)  # The modification time must not matter.
    modified = extract_matrix(project, Loudness())
    assert len(pop_extracted_lengths()) == 1
    assert np.flatnonzero((original != modified).any(1)).tolist() == [7]
    assert modified[7, 0] == pytest.approx(original[7, 0] / 2, rel=1e-3)


def test_key_depends_on_arguments_but_not_on_paths_or_ids(project):
    expected = extract_matrix(project, Loudness())
    pop_extracted_lengths()
    (project.directory / "wav").rename(project.directory / "moved")
    project.rows = project.rows.assign(audio=project.rows["audio"].str.replace("wav/", "moved\\"), id=range(121))
    np.testing.assert_array_equal(extract_matrix(project, Loudness(scale=1.0)), expected)
    assert not pop_extracted_lengths()
    np.testing.assert_allclose(extract_matrix(project, Loudness(2.0)), 2 * expected, rtol=1e-6)


def test_segments_match_separate_files(project):
    expected = extract_matrix(project, Loudness())
    clips = [soundfile.read(project.directory / path, dtype="int16")[0] for path in project.rows["audio"]]
    soundfile.write(project.directory / "all.wav", np.concatenate(clips), 16_000)
    boundaries = np.cumsum([0, *map(len, clips)]) / 16_000
    project.rows = project.rows.assign(audio="all.wav", start=boundaries[:-1], end=boundaries[1:])
    np.testing.assert_array_equal(extract_matrix(project, Loudness()), expected)


def test_cached_layers_are_reused_until_weights_change(project, tiny, tmp_path, monkeypatch):
    model = str(shutil.copytree(tiny("wav2vec2"), tmp_path / "model"))
    all_layers = extract_matrix(project, SpeechEncoder(model)).reshape(121, 3, 32)
    with monkeypatch.context() as patch:
        patch.setattr(SpeechEncoder, "load", lambda *_: pytest.fail("The weights were loaded."))
        np.testing.assert_array_equal(extract_matrix(project, SpeechEncoder(model, layer=1)), all_layers[:, 1])
        np.testing.assert_array_equal(extract_matrix(project, SpeechEncoder(model, layer="last")), all_layers[:, 2])
        with pytest.raises(InputError, match=r"layer 3.*0 to 2"):
            extract_matrix(project, SpeechEncoder(model, layer=3))
    shutil.copytree(tiny("wav2vec2-pre-norm"), model, dirs_exist_ok=True)
    assert not np.allclose(extract_matrix(project, SpeechEncoder(model, layer=1)), all_layers[:, 1])


def test_on_the_fly_matches_precomputed_and_caches_no_vectors(project, tiny):
    actual = extract_matrix(project, SpeechEncoder(tiny("whisper")), on_the_fly=True)
    with closing(sqlite3.connect(CACHE_FILE)) as database:
        assert database.execute("SELECT DISTINCT step FROM entries").fetchall() == [("length",)]
    np.testing.assert_allclose(actual, extract_matrix(project, SpeechEncoder(tiny("whisper"))), atol=1e-5)


def test_corrupt_entries_are_recomputed(project):
    expected = extract_matrix(project, Loudness())
    pop_extracted_lengths()
    with closing(sqlite3.connect(CACHE_FILE)) as database, database:
        key_query = "SELECT key FROM entries WHERE step = 'Loudness' LIMIT 3"
        database.execute(f"UPDATE entries SET value = zeroblob(length(value)) WHERE key IN ({key_query})")
    np.testing.assert_array_equal(extract_matrix(project, Loudness()), expected)
    assert len(pop_extracted_lengths()) == 3


def test_file_modified_after_hashing_raises(project):
    data = create_data(project, Loudness())
    data.validate_corpus()
    soundfile.write(project.directory / project.rows["audio"][7], make_tone(), 16_000)
    with pytest.raises(InputError, match=r"u007\.wav"):
        data.extract_features()


@pytest.mark.slow
def test_killed_run_keeps_finished_rows(project):
    project.data |= RAW_AUDIO
    assert run_train_script(*project.write_arguments("extract"), check=False, DIE_AFTER="50").returncode == -9
    finished = pop_extracted_lengths()
    main(project.write_arguments("extract"))
    remaining = pop_extracted_lengths()
    assert len(finished) >= 50
    assert len(finished) + len(remaining) == len({*finished, *remaining}) == 121


@pytest.mark.slow
def test_concurrent_runs_share_cache(project, tmp_path):
    project.data |= RAW_AUDIO
    command = [sys.executable, ROOT / "train.py", *project.write_arguments("extract")]
    processes = [subprocess.Popen(command) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    pop_extracted_lengths()
    actual = extract_matrix(project, Loudness())
    assert not pop_extracted_lengths()
    np.testing.assert_array_equal(actual, extract_matrix(project, Loudness(), cache_dir=tmp_path / "fresh"))


@pytest.mark.slow
def test_cached_features_need_no_hub_or_model_files(project, empty_hub):
    project.data["features"] = {"words": make_component("TextEncoder", model="sentence-transformers/all-MiniLM-L6-v2")}
    run = project.fit()
    assert len(run.provenance["models"]["words"]["revision"]) == 40
    run_train_script(*project.write_arguments("fit", "--out", "again"), **empty_hub.environment)
    assert not empty_hub.requests
    assert (project.directory / "again/results.csv").read_text() == (run.directory / "results.csv").read_text()


@pytest.mark.slow
def test_unknown_model_fails_before_extraction(project, empty_hub):
    project.data["features"]["words"] = make_component("TextEncoder", model="nobody/nothing")
    process = run_train_script(*project.write_arguments("fit", "--out", "run"), check=False, **empty_hub.environment)
    assert process.returncode == 1
    assert "'nobody/nothing'" in process.stderr
    assert "Traceback" not in process.stderr
    assert not pop_extracted_lengths()
    assert not (project.directory / "run").exists()


@pytest.mark.slow
def test_key_depends_on_precision_and_auto_accepts_either(project, monkeypatch):
    def extract_with_precision(precision, has_fast_bfloat16):
        monkeypatch.setattr("affectnet.runtime.inference.has_fast_bfloat16", lambda: has_fast_bfloat16)
        model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        return extract_matrix(project, TextEncoder(model, 1, precision=precision))

    project.rows = project.rows[:22]
    half = extract_with_precision("auto", has_fast_bfloat16=True)
    full = extract_with_precision("full", has_fast_bfloat16=True)
    assert 0 < np.linalg.norm(half - full) / np.linalg.norm(full) < 0.02
    np.testing.assert_array_equal(extract_with_precision("auto", has_fast_bfloat16=False), half)


def test_cache_command_lists_prunes_and_clears(project, tiny, capsys):
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"))
    main(project.write_arguments("extract"))
    main(["cache"])
    assert f"{project.rows['text'].nunique()}  TextEncoder {tiny('bert')}" in capsys.readouterr().out

    main(["cache", "--prune", tiny("bert")])
    listing = capsys.readouterr().out
    assert "121  Loudness" in listing
    assert "TextEncoder" not in listing
    with pytest.raises(SystemExit):
        main(["cache", "--prune", "Loud"])

    cache_path = project.directory / CACHE_FILE
    original_size = cache_path.stat().st_size
    main(["cache", "--clear"])
    assert cache_path.stat().st_size < original_size
    pop_extracted_lengths()
    extract_matrix(project, Loudness())
    assert len(pop_extracted_lengths()) == 121


@pytest.mark.slow
@pytest.mark.parametrize(("command", "max_bytes"), [("fit", 0), ("ablate", 0), ("layers", 0), ("layers", 40_000)])
def test_streamed_features_match_in_memory_features(project, tiny, monkeypatch, command, max_bytes):
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"))
    expected = project.run(command, "in_memory").predictions
    monkeypatch.setattr("affectnet.data.sources.MAX_IN_MEMORY_BYTES", max_bytes)
    monkeypatch.setattr("affectnet.training.backends.planning.CPU_GROUP_WEIGHTS", 1000)
    assert_frame_equal(project.run(command, "streamed").predictions, expected, atol=1e-3)


@pytest.mark.slow
def test_parallel_decoding_matches_serial_decoding(project, tmp_path, monkeypatch):
    expected = extract_matrix(project, Loudness())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr("affectnet.io.audio.recordings.BYTES_PER_WORKER", 1)
    np.testing.assert_array_equal(extract_matrix(project, Loudness(), cache_dir=tmp_path / "other"), expected)

    # A worker's error must arrive without its traceback.
    data = create_data(project, Loudness(2.0))
    data.validate_corpus()
    soundfile.write(project.directory / project.rows["audio"][7], make_tone(), 16_000)
    with pytest.raises(InputError, match=r"^\S+u007\.wav "):
        data.extract_features()
