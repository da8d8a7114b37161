"""Cache keys, folds and scores equal those that release 0.6.0 computed.

A changed cache key makes users extract their features again, and changed folds invalidate their checkpoints. A test
without an entry in tests/snapshots.json fails and prints the value to add.
"""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import yaml
from helpers import ROOT, make_component

from affectnet.cli import main

TEXT_MODEL = {"model": "sentence-transformers/all-MiniLM-L6-v2", "precision": "full"}
SPEECH_MODEL = {"model": "openai/whisper-tiny", "precision": "full"}
RAW_AUDIO = {"trim_pauses": False, "normalize_level": False}


CACHE_CASES = {
    "open_smile": RAW_AUDIO | {"features": {"x": make_component("OpenSmile")}},
    "hybrid_vad": {"features": {"x": make_component("OpenSmile", feature_set="GeMAPSv01b")}},
    "silero_vad": {"vad": "silero", "features": {"x": make_component("OpenSmile", feature_set="GeMAPSv01b")}},
    "speech_encoder": RAW_AUDIO | {"features": {"x": make_component("SpeechEncoder", **SPEECH_MODEL, layer=1)}},
    "text_encoder": {"features": {"x": make_component("TextEncoder", **TEXT_MODEL)}},
    "trainable_layers": {"features": {"x": make_component("TextEncoder", **TEXT_MODEL, trainable_layers=1)}},
    "lexicon": {"features": {"x": make_component("Lexicon", path="lexicon.csv")}},
    "morphosyntax": {
        "derive": {"parse": make_component("Conllu", path="parses.conllu")},
        "features": {"x": make_component("Morphosyntax")},
    },
    "whisper": {"derive": {"x": make_component("Whisper", **SPEECH_MODEL, language="en")}},
    "spectral_gate": {"derive": {"x": make_component("SpectralGate")}},
}
TRAINING_CASES = {
    "default": ("fit", {}, {}),
    "leave_one_speaker_out": ("fit", {"folds": "speaker"}, {}),
    "dialogues": ("fit", {"columns": {"dialogue": "call"}, "folds": 3}, {}),
    "train_fraction": ("fit", {"train_fraction": 0.5, "center": "speaker"}, {}),
    "corpora": ("fit", {"manifest": {"north": "manifest.csv", "south": "south.csv"}}, {}),
    "weight_averaging": ("fit", {}, {"weight_averaging": 3, "patience": 2, "hidden": [4]}),
    "probe": ("fit", {}, {"class_path": "LinearProbe"}),
    "ablate": ("ablate", {}, {}),
}


def get_snapshot(kind, case, actual):
    snapshots = json.loads((ROOT / "tests/snapshots.json").read_text())[kind]
    assert case in snapshots, f"SNAPSHOT {json.dumps([kind, case, actual])}"
    return snapshots[case]


def run_command(command, config, *options):
    Path("config.yaml").write_text(yaml.safe_dump(config | {"trainer": {"accelerator": "cpu"}}, sort_keys=False))
    main([command, "--config", "config.yaml", *options])


def write_manifest(path, seed):
    a, b, noise = np.random.default_rng(seed).normal(size=(3, 96)).round(3)
    index = np.arange(96)
    columns = {"speaker": [f"s{value}" for value in index % 8], "call": index % 8 // 2 * 10 + index // 32}
    columns |= {"a": a, "b": b, "valence": (a + noise / 3).round(3), "emotion": np.where(b > noise / 2, "joy", "fear")}
    pd.DataFrame(columns).to_csv(path, index_label="id")


@pytest.mark.slow
@pytest.mark.parametrize("case", CACHE_CASES)
def test_cache_keys_match_snapshot(case):
    words = ["good", "bad", "day"]
    time = np.arange(8000) / 16_000
    for index, word in enumerate(words):
        harmonics = sum(np.sin(2 * np.pi * (120 + 30 * index) * order * time) / order for order in range(1, 9))
        soundfile.write(f"{word}.wav", (6000 * harmonics * np.hanning(8000)).astype(np.int16), 16_000)
    rows = {"id": words, "text": words, "audio": [f"{word}.wav" for word in words], "speaker": words}
    pd.DataFrame(rows).to_csv("manifest.csv", index=False)
    Path("lexicon.csv").write_text("word,valence\ngood,1\nbad,-1\n")
    Path("parses.conllu").write_text("".join(f"1\t{word}\t{word}\tADJ\t_\t_\t0\troot\t_\t_\n\n" for word in words))

    run_command("extract", {"data": {"manifest": "manifest.csv", "cache_dir": "cache"} | CACHE_CASES[case]})

    with closing(sqlite3.connect("cache/cache-v1.sqlite")) as database:
        entries = database.execute("SELECT step, key FROM entries WHERE step NOT IN ('length', 'revision')")
        keys = sorted(f"{step}: {key[:16]}" for step, key in entries)
    assert keys
    assert keys == get_snapshot("cache_keys", case, keys)


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_folds_and_scores_match_snapshot(case):
    command, data_overrides, model = TRAINING_CASES[case]
    write_manifest("manifest.csv", seed=0)
    write_manifest("south.csv", seed=1)
    features = {name: make_component("Columns", names=[name]) for name in "ab"}
    data = {"manifest": "manifest.csv", "targets": ["valence", "emotion"], "features": features, "seeds": 2}

    run_command(command, {"data": data | data_overrides, "model": model}, "--out", "run", "--report", "false")

    assignments = pd.read_parquet("run/predictions.parquet")[["split", "fold", "id"]].astype(str).drop_duplicates()
    folds = hashlib.sha256("\n".join(sorted(assignments.agg(" ".join, axis=1))).encode()).hexdigest()[:16]
    results = pd.read_csv("run/results.csv").query("fold == 'all' and split == 'test' and metric in ('ccc', 'wf1')")
    actual = {"folds": folds, "scores": results["value"].round(5).tolist()}
    expected = get_snapshot("training", case, actual)
    assert actual["folds"] == expected["folds"]
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-3)
