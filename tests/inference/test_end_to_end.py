"""Prediction and export with an EndToEndModel reproduce the predictions of its fit."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import soundfile
import torch
from dialogue_rows import assert_close, make_dialogues
from helpers import RAW_AUDIO, Project, make_component, make_tone, select_rows
from hypothesis import given
from hypothesis import strategies as st

import affectnet
from affectnet import InputError, Predictor
from affectnet.cli import main
from affectnet.data.sequences.sources import SequenceSet, SequenceSource
from affectnet.features import SpeechEncoder
from affectnet.inference import scoring
from affectnet.models.end_to_end.embedding import embed_in_batches
from affectnet.models.end_to_end.encoders import TrainableEncoder

SAMPLE_RATE = 16_000


def configure_dialogues(project, features, **settings):
    """Give ``project`` shuffled dialogues with audio, a fixed test set, and an end-to-end model of ``features``."""
    rows = make_dialogues(dialogues_per_session=2, turn_count=6).sample(frac=1, random_state=0).reset_index(drop=True)
    project.rows = rows.assign(split=np.array(["train", "train", "train", "dev", "test"])[rows["session"]])
    project.add_audio()
    project.rows["audio"] = [str(project.directory / path) for path in project.rows["audio"]]
    project.data |= RAW_AUDIO | {"features": features, "targets": ["valence", "emotion"]}
    project.config["model"] = make_component(
        "EndToEndModel", projection_width=8, encoder_learning_rate=0.01, **settings
    )
    project.config["trainer"]["max_epochs"] = 2


def assert_matches_test_predictions(table, run, fold="all"):
    for target, columns in {"valence": ["valence"], "emotion": list(table.filter(like="emotion_prob_"))}.items():
        expected = select_rows(run.predictions, split="test", fold=fold, target=target)
        stored_columns = [name.removeprefix("emotion_") for name in columns] if target == "emotion" else ["prediction"]
        assert len(expected) > 0
        assert_close(table.set_index("id").loc[expected["id"], columns], expected[stored_columns].astype(float))


@pytest.fixture(scope="module")
def rows_and_run(tiny, tmp_path_factory):
    """Two members with cross-attention between speech in several windows and text with earlier turns."""
    project = Project(tmp_path_factory.mktemp("end_to_end"))
    features = {
        "voice": make_component("SpeechEncoder", model=tiny("whisper"), trainable_layers=1),
        "words": make_component("TextEncoder", model=tiny("bert"), trainable_layers=1, context_turns=2),
        "a": make_component("Columns", names=["a"]),
    }
    settings = {"pooling": "attentive", "fusion": "cross_attention", "frozen_weight": 0.25, "max_seconds": 1}
    configure_dialogues(project, features, **settings)
    for index, path in enumerate(project.rows["audio"][::4]):
        soundfile.write(path, make_tone(200 + index, 2.1) * np.linspace(0, 1, 33_600), SAMPLE_RATE)
    project.data |= {"seeds": 2, "cache_dir": str(project.directory)}
    with mock.patch.object(os, "environ", os.environ.copy()):  # A fit stores its seed there.
        return project.rows, project.fit()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 5, 256])
def test_checkpoint_reproduces_test_predictions_in_any_batches(rows_and_run, monkeypatch, batch_size):
    rows, run = rows_and_run
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", batch_size)
    rows.query("split == 'test'").drop(columns=["valence", "emotion"]).sort_values("text").to_csv(
        "new.csv", index=False
    )
    main(["predict", f"--ckpt_path={run.checkpoint}", "--input=new.csv", "--out=new.parquet"])
    table = pd.read_parquet("new.parquet")
    assert_matches_test_predictions(table, run)
    assert (table["valence_low"] < table["valence_high"]).all()
    assert (table["emotion_sd"] > 0).all()


@pytest.mark.slow
def test_export_is_self_contained_and_described(rows_and_run):
    rows, run = rows_and_run
    directory = Path(shutil.move(affectnet.export(run.checkpoint, "export"), "moved"))
    assert_matches_test_predictions(Predictor(directory).predict(rows), run)
    weight_names = safetensors.torch.load_file(directory / "ensemble.safetensors").keys()
    assert weight_names == torch.load(run.checkpoint)["state_dict"].keys()
    assert not any("frozen_blocks" in name for name in weight_names)
    assert str(run.directory.parent.parent) not in (directory / "affectnet.json").read_text()

    card = " ".join((directory / "README.md").read_text().split())
    for fact in ("2 in all", "`trainable_layers: 1`, as whole blocks", "attentive pooling after cross-attention"):
        assert fact in card
    for fact in ("`context_turns: 2`", "a weight of 0.25", "Its `dialogue`, `turn` and `speaker`"):
        assert fact in card
    with pytest.raises(InputError, match="'words' reads earlier turns"):
        affectnet.export(run.checkpoint, "graph", onnx=True)


@pytest.mark.slow
def test_later_turns_and_invalid_rows_do_not_affect_predictions(rows_and_run, caplog):
    rows, run = rows_and_run
    test_rows, predictor = rows.query("split == 'test'"), Predictor(run.checkpoint)
    expected = predictor.predict(test_rows).set_index("id")["valence"]
    early_turns = test_rows.query("turn < 3")
    invalid_row = early_turns[:1].assign(id="invalid", turn=-1, audio="missing.wav")
    assert_close(
        predictor.predict(pd.concat([invalid_row, early_turns]))["valence"], [np.nan, *expected[early_turns["id"]]]
    )

    first_turns = predictor.predict(test_rows.drop(columns=["dialogue", "turn"]))["valence"]
    assert np.isclose(first_turns, expected, rtol=0, atol=1e-4).tolist() == (test_rows["turn"] == 0).tolist()
    assert any("12 rows have no dialogue" in message for message in caplog.messages)


@pytest.mark.slow
def test_transcribed_windows_are_consecutive_turns_across_batches(project, tiny, monkeypatch):
    class ToneTranscriber(affectnet.derive.Transform):
        reads, writes = ("audio",), "text"

        def __init__(self, model, language, revision):
            self.input = "audio"

        def derive(self, inputs):
            return [["good", "bad day", "very", "day"][round(10 * clip.max()) % 4] for clip in inputs]

    configure_dialogues(project, {"words": make_component("TextEncoder", model=tiny("bert"), context_turns=3)})
    predictor = Predictor(project.fit().checkpoint)
    soundfile.write(
        "long.wav", np.concatenate([make_tone(seconds=1) * level / 4 for level in range(1, 10)]), SAMPLE_RATE
    )
    monkeypatch.setattr("affectnet.inference.trained_model.Whisper", ToneTranscriber)
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 2)
    table = predictor.predict("long.wav", transcribe="tones", window=1)
    assert table["text"].tolist() == (["bad day", "very", "day", "good"] * 3)[:9]

    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 256)
    turns = pd.DataFrame({"text": table["text"], "dialogue": "long", "turn": range(9)})
    assert_close(table["valence"], predictor.predict(turns)["valence"])
    assert table["valence"][0] != pytest.approx(table["valence"][4], abs=1e-3)


@pytest.mark.slow
def test_centered_model_with_frame_table_and_context_reproduces_each_fold(project, tiny, monkeypatch):
    features = {
        "voice": make_component("SpeechEncoder", model=tiny("wav2vec2"), layer=1, trainable_layers=1),
        "face": make_component("FrameTable", input="face", columns=["x", "y"]),
        "before": make_component("Context", of="voice"),
    }
    configure_dialogues(project, features, lora_rank=2, frozen_weight=0)
    project.rows = project.rows.drop(columns="split").assign(
        face=project.rows["id"] + ".npy", fold=project.rows["session"] % 3 + 1
    )
    for index, path in enumerate(project.rows["face"]):
        np.save(path, np.random.default_rng(index).normal(size=(1 + index % 7, 2)))
    project.data["center"] = "speaker"
    run = project.fit()

    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 25)
    export_directory = affectnet.export(run.checkpoint, "export")
    for fold, source in ((1, run.checkpoint), (3, export_directory)):
        table = Predictor(source, fold=fold).predict(project.rows)
        assert_matches_test_predictions(table, run, str(fold))
        assert table["valence_sd"].isna().all()
    with pytest.raises(InputError, match="no fold 4"):
        Predictor(run.checkpoint, fold=4)


@pytest.mark.slow
def test_predictor_loads_each_encoder_once_and_skips_unused_frozen_pass(project, tiny, monkeypatch):
    model_directory = Path(shutil.copytree(tiny("whisper"), "whisper"))
    voice = make_component("SpeechEncoder", model="whisper", trainable_layers=1)
    configure_dialogues(project, {"voice": voice}, frozen_weight=0)
    project.data["seeds"] = 2
    run = project.fit()

    predictor, test_rows = Predictor(run.checkpoint), project.rows.query("split == 'test'")
    with (
        mock.patch.object(SpeechEncoder, "load_network_and_preprocessor", side_effect=AssertionError),
        mock.patch.object(
            TrainableEncoder, "encode_frozen", autospec=True, side_effect=TrainableEncoder.encode_frozen
        ) as encode,
    ):
        for _ in range(2):
            assert_matches_test_predictions(predictor.predict(test_rows), run)
    assert sum(len(call.args[1].lengths) for call in encode.call_args_list) == 2 * len(test_rows)

    (model_directory / "notes.txt").write_text("changed")
    with pytest.raises(InputError, match="whisper has changed"):
        Predictor(run.checkpoint)


@pytest.mark.slow
def test_export_omits_init_from_path_and_initializes_another_fit(project, tiny):
    configure_dialogues(project, {"words": make_component("TextEncoder", model=tiny("bert"), trainable_layers=1)})
    first_export = affectnet.export(project.fit("first").checkpoint, "first_export")
    project.config["model"]["init_args"]["init_from"] = str(first_export.absolute())
    directory = affectnet.export(project.fit("second").checkpoint, "second_export")
    assert json.loads((directory / "affectnet.json").read_text())["settings"]["init_from"] is None
    card = (directory / "README.md").read_text()
    assert "started from another model's weights" in card
    assert "first_export" not in card


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 12), st.integers(1, 12))
def test_each_feature_averages_its_own_windows(lengths, first_window, second_window):
    arrays = [np.random.default_rng(length).normal(size=(length, 1)).astype(np.float32) for length in lengths]
    max_lengths = {"first": first_window, "second": second_window}
    sources = {
        name: SequenceSource.from_rows("frames", lengths, enumerate(arrays), size) for name, size in max_lengths.items()
    }

    def sum_frames(sequences):
        return {name: inputs.padded.values.sum(1) for name, inputs in sequences.items()}

    rows = np.arange(len(lengths))
    embeddings = embed_in_batches(sum_frames, SequenceSet(sources, len(lengths)), rows, torch.device("cpu")).values
    for name, size in max_lengths.items():
        assert_close(embeddings[name], [array.sum(0) / np.ceil(len(array) / size) for array in arrays])
