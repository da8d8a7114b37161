"""Prediction computes the same Context features as training."""

import os

import numpy as np
import pandas as pd
import pytest
import soundfile
from dialogue_rows import assert_close, make_dialogues
from helpers import RAW_AUDIO, Project, make_component, make_tone, select_rows

from affectnet import Predictor
from affectnet.cli import main
from affectnet.inference import scoring

SAMPLE_RATE = 16_000


def configure_context(project, source_feature):
    """Give ``project`` shuffled dialogues, whose names repeat across the splits, and a Context of a feature."""
    rows = make_dialogues(dialogues_per_session=2, turn_count=6).sample(frac=1, random_state=0).reset_index(drop=True)
    project.rows = rows.assign(split=np.array(["train", "train", "train", "dev", "test"])[rows["session"]])
    project.rows["dialogue"] %= 6
    project.data["features"] = {"before": make_component("Context", of="now"), "now": source_feature}
    project.config["trainer"]["max_epochs"] = 2


def assert_matches_test_predictions(table, run):
    expected = select_rows(run.predictions, split="test", fold="all")
    assert_close(table.set_index("id").loc[expected["id"], "valence"], expected["prediction"].astype(float))


@pytest.fixture(scope="module")
def rows_and_run(tiny, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("dialogues"))
    configure_context(project, make_component("TextEncoder", model=tiny("bert")))
    project.data["cache_dir"] = str(project.directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())  # A fit stores its seed there.
        return project.rows, project.fit()


def test_checkpoint_and_export_reproduce_test_predictions(rows_and_run, monkeypatch):
    rows, run = rows_and_run
    monkeypatch.setattr(scoring, "MAX_BATCH_SEGMENTS", 25)  # Dialogues then span several batches.
    rows.drop(columns="valence").sort_values("text").to_csv("new.csv", index=False)
    main(["export", f"--ckpt_path={run.checkpoint}", "--out=export"])
    for model_path in (run.checkpoint, "export"):
        main(["predict", f"--ckpt_path={model_path}", "--input=new.csv", "--out=new.parquet", "--overwrite"])
        assert_matches_test_predictions(pd.read_parquet("new.parquet"), run)


def test_onnx_export_rejects_context(rows_and_run, capsys):
    _, run = rows_and_run
    with pytest.raises(SystemExit):
        main(["export", f"--ckpt_path={run.checkpoint}", "--out=export", "--onnx"])
    message = capsys.readouterr().err
    assert "'before'" in message
    assert "Context" in message


def test_later_turns_and_invalid_rows_do_not_affect_predictions(rows_and_run):
    rows, run = rows_and_run
    test_rows, predictor = rows.query("split == 'test'"), Predictor(run.checkpoint)
    expected = predictor.predict(test_rows).set_index("id")["valence"]
    early_turns = test_rows.query("turn < 3").astype({"turn": str})
    table = predictor.predict(pd.concat([early_turns[:1].assign(id="invalid", turn="?!"), early_turns]))
    assert "turn '?!'" in table["error"][0]
    assert_close(table["valence"], [np.nan, *expected[early_turns["id"]]])


def test_rows_without_dialogue_are_scored_as_first_turns(rows_and_run, caplog):
    rows, run = rows_and_run
    test_rows, predictor = rows.query("split == 'test'"), Predictor(run.checkpoint)
    with_context = predictor.predict(test_rows)["valence"]
    without_context = predictor.predict(texts=list(test_rows["text"]))["valence"]
    assert np.isclose(without_context, with_context, atol=1e-4).tolist() == (test_rows["turn"] == 0).tolist()
    assert any("12 rows" in message and "dialogue" in message for message in caplog.messages)


@pytest.mark.slow
def test_centered_context_model_agrees_in_fit_test_and_predict(project):
    configure_context(project, make_component("Columns", names=["a", "b"]))
    project.data["center"] = "speaker"
    run = project.fit()
    project.rows = project.rows.query("split == 'test'")[::-1]
    table = Predictor(run.checkpoint).predict(project.rows)
    assert_matches_test_predictions(table, run)
    assert_matches_test_predictions(table, project.run("test", "retested", "--ckpt_path", run.checkpoint))


@pytest.mark.slow
def test_utterances_of_one_recording_form_one_dialogue(project):
    configure_context(project, make_component("custom_components.Loudness"))
    project.data.update(RAW_AUDIO)
    project.add_audio()
    for index, path in enumerate(project.rows["audio"]):
        soundfile.write(path, make_tone(200 + index) * (1 + index % 9) / 9, SAMPLE_RATE)
    predictor = Predictor(project.fit().checkpoint, trust=True)
    (project.directory / "long").mkdir()
    for name, seconds in (("a", 11), ("b", 12)):
        crescendo = make_tone(seconds=seconds) * np.linspace(0.1, 1, seconds * SAMPLE_RATE)
        soundfile.write(f"long/{name}.wav", crescendo, SAMPLE_RATE)

    table = predictor.predict("long")
    assert table["id"].value_counts().min() > 3
    segments = table[["start", "end"]].assign(audio="long/" + table["id"], dialogue=table["id"])
    assert_close(predictor.predict(segments[::-1])["valence"][::-1], table["valence"])
    assert not np.allclose(predictor.predict(segments.drop(columns="dialogue"))["valence"], table["valence"])
