"""The inputs that predict accepts, and the agreement of its output with the run's predictions."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from helpers import assign_split, make_component, make_rows, make_tone, select_rows
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.metrics import log_loss

from affectnet import InputError, Predictor
from affectnet.cli import main

SAMPLE_RATE = 16_000


@pytest.fixture
def project(project, tiny):
    project.rows = assign_split(make_rows(44), dev=False)
    project.add_audio()
    project.data |= {"targets": ["valence", "emotion"], "folds": 2}
    project.data["features"] = {"voice": make_component("SpeechEncoder", model=tiny("whisper"))}
    return project


def run_predict_command(checkpoint, source, *options):
    main(["predict", f"--ckpt_path={checkpoint}", f"--input={source}", "--out=new.csv", "--overwrite", *options])
    return pd.read_csv("new.csv")


@pytest.mark.slow
def test_checkpoint_alone_reproduces_test_predictions(project, tiny, spacy_model):
    Path("lexicon.csv").write_text("word,valence\ngood,1\nbad,-1\n")
    project.data["derive"] = {
        "clean": make_component("SpectralGate"),
        "parse": make_component("Spacy", model=spacy_model),
    }
    project.data["features"] |= {
        "egemaps": make_component("OpenSmile", input="clean"),
        "words": make_component("TextEncoder", model=tiny("bert"), layer=1),
        "lexicon": make_component("Lexicon", path="lexicon.csv"),
        "tags": make_component("Morphosyntax"),
        "b": make_component("Columns", names=["b"]),
    }
    run = project.fit()
    checkpoint = shutil.move(run.checkpoint, "moved.ckpt")
    select_rows(project.rows, split="test")[["id", "audio", "text", "b"]].to_csv("rows.csv", index=False)
    for path in ("lexicon.csv", "manifest.csv", "config.yaml", "cache/cache-v1.sqlite"):
        Path(path).unlink()

    table = run_predict_command(checkpoint, "rows.csv", "--trust")
    ratings = select_rows(run.predictions, split="test", target="valence").astype({"prediction": float})
    ratings_by_fold = ratings.pivot(index="id", columns="fold", values="prediction")
    np.testing.assert_allclose(table["valence"], ratings_by_fold["all"], atol=1e-3)
    np.testing.assert_allclose(table["valence_sd"], ratings_by_fold[["1", "2"]].std(axis=1), atol=1e-3)
    labels = select_rows(run.predictions, split="test", target="emotion", fold="all")
    assert table["emotion"].tolist() == labels["prediction"].tolist()
    np.testing.assert_allclose(table.filter(like="_prob_"), labels.filter(like="prob_"), atol=1e-4)

    single_fold_table = run_predict_command(checkpoint, "rows.csv", "--trust", "--fold=2")
    np.testing.assert_allclose(single_fold_table["valence"], ratings_by_fold["2"], atol=1e-3)


def test_directory_file_and_array_inputs_agree_and_corrupt_file_fails_only_its_row(project, capsys):
    checkpoint = project.fit().checkpoint
    Path("wav/u003.wav").write_text("corrupt")
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        run_predict_command(checkpoint, "wav")
    assert exit_info.value.code == 1
    assert "u003.wav" in capsys.readouterr().err
    table = pd.read_csv("new.csv").set_index("id")
    assert table.index[table["valence"].isna()].tolist() == table["error"].dropna().index.tolist() == ["u003.wav"]
    assert len(table) == 44

    samples = soundfile.read("wav/u005.wav", dtype="int16")[0]
    sources = ["wav/u005.wav", samples, samples / 32768, torch.tensor(np.stack([samples, samples]) / 32768)]
    ratings = Predictor(checkpoint).predict(sources, sample_rate=SAMPLE_RATE)["valence"]
    np.testing.assert_allclose(ratings, table["valence"]["u005.wav"], atol=1e-3)


@pytest.mark.parametrize(("out", "expected"), [("rows.csv", "--input"), ("rows.csv/new.csv", "rows.csv is not")])
def test_unusable_output_path_is_rejected_before_loading_the_checkpoint(out, expected, capsys):
    Path("rows.csv").write_text("text\nhello\n")
    with pytest.raises(SystemExit):
        main(["predict", "--ckpt_path", "missing.ckpt", "--input", "rows.csv", "--out", out, "--overwrite"])
    assert expected in capsys.readouterr().err
    assert Path("rows.csv").read_text() == "text\nhello\n"


def test_language_requires_transcribe(project):
    with pytest.raises(InputError, match=r"transcribe.*'de'"):
        Predictor(project.fit().checkpoint).predict("manifest.csv", language="de")


def test_invalid_arguments_are_rejected_with_their_values(project):
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    checkpoint = project.fit().checkpoint
    predictor, path = Predictor(checkpoint, trust=True), "wav/u005.wav"
    for arguments, expected_pattern in [
        ({}, "`source`.*`texts`"),
        ({"source": [path] * 3, "texts": ["a", "b"]}, "`source`.*`texts`.* 3 and 2"),
        ({"source": make_tone()}, "`sample_rate`.*None"),
        ({"source": np.zeros((9, 100)), "sample_rate": SAMPLE_RATE}, r"`source`.*\(9, 100\)"),
        ({"source": path, "hop": 2}, "`window`.*hop=2"),
        ({"source": path, "window": 1, "hop": 2}, "hop=2.*window=1"),
        ({"source": path, "files": {"table": "table.csv"}}, "--file.*'table'"),
    ]:
        with pytest.raises(InputError, match=expected_pattern):
            predictor.predict(**arguments)
    with pytest.raises(InputError, match="device='abacus'"):
        Predictor(checkpoint, trust=True, device="abacus")


def test_windows_equal_separate_clips(project):
    checkpoint = project.fit().checkpoint
    waveform = np.concatenate([make_tone(200, 1), make_tone(400, 1), make_tone(300, 0.5)])
    soundfile.write("long.wav", waveform, SAMPLE_RATE, "FLOAT")
    table = run_predict_command(checkpoint, "long.wav", "--window=1")
    assert table[["start", "end"]].to_numpy().tolist() == [[0, 1], [1, 2], [1.5, 2.5]]
    clips = [waveform[start : start + SAMPLE_RATE] for start in (0, 16_000, 24_000)]
    expected = Predictor(checkpoint).predict(clips, sample_rate=SAMPLE_RATE)
    np.testing.assert_allclose(table["valence"], expected["valence"], atol=1e-3)


@pytest.mark.slow
def test_text_model_requires_texts_or_transcription(project, tiny, corpora):
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"))}
    predictor, path = Predictor(project.fit().checkpoint), corpora / "emodb/wav/03a01Nc.wav"
    with pytest.raises(InputError, match=r"'text'.*--transcribe"):
        predictor.predict(path)
    transcribed = predictor.predict(path, transcribe="openai/whisper-tiny", language="de")
    assert "liegt" in transcribed["text"][0]
    assert predictor.predict(texts=transcribed["text"][0])["valence"][0] == transcribed["valence"][0]


def test_training_feature_table_is_used_only_for_training_manifest(project):
    project.rows[["id", "a"]].to_csv("table.csv", index=False)
    project.data["features"] = {"table": make_component("FeatureTable", path="table.csv")}
    predictor = Predictor(project.fit().checkpoint)
    expected = predictor.predict("manifest.csv")["valence"]

    project.rows[["id"]].to_csv("other.csv", index=False)
    with pytest.raises(InputError, match="--file table=PATH"):
        predictor.predict("other.csv")
    pd.testing.assert_series_equal(predictor.predict("other.csv", files={"table": "table.csv"})["valence"], expected)
    project.rows[["a"]].to_csv("inline.csv", index=False)
    pd.testing.assert_series_equal(predictor.predict("inline.csv")["valence"], expected)


def test_custom_extractor_requires_trust(project):
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    with pytest.raises(InputError, match=r"custom_components\.Loudness.*--trust"):
        Predictor(project.fit().checkpoint)


def test_rewrite_endpoint_requires_trust_and_failed_request_fails_only_its_row(project, tiny, chat):
    project.data["derive"] = {"rewritten": make_component("Rewrite", model="any", endpoint=chat.url, prompt="correct")}
    project.data["features"] = {"words": make_component("TextEncoder", model=tiny("bert"), input="rewritten")}
    checkpoint = project.fit().checkpoint
    with pytest.raises(InputError, match=f"{re.escape(chat.url)}.*--trust"):
        Predictor(checkpoint)
    chat.script = {"second": [{"finish": "length"}]}
    table = Predictor(checkpoint, trust=True).predict(texts=["first", "second"])
    assert table["rewritten"][0] == "FIRST"
    assert re.search("'rewritten'.*truncated", table["error"][1])


def test_changed_local_encoder_is_rejected_until_restored(project, tiny):
    shutil.copytree(tiny("wav2vec2"), "encoder")
    project.data["features"] = {"voice": make_component("SpeechEncoder", model="encoder")}
    checkpoint = project.fit().checkpoint
    shutil.copytree(tiny("hubert"), "encoder", dirs_exist_ok=True)
    predictor = Predictor(checkpoint)
    with pytest.raises(InputError, match=re.escape(str(Path("encoder").absolute()))):
        predictor.predict("wav")
    shutil.copytree(tiny("wav2vec2"), "encoder", dirs_exist_ok=True)
    assert predictor.predict("wav")["valence"].notna().all()


def test_temperature_minimizes_validation_log_loss(project):
    project.rows = assign_split(make_rows(1100))
    project.data |= {"targets": ["emotion"], "features": {"a": make_component("Columns", names=["a"])}}

    def fit_validation_predictions(calibrate):
        run = project.fit(f"run-{calibrate}", "--model.calibrate", calibrate, "--trainer.max_epochs=1")
        return select_rows(run.predictions, split="val", fold="all")

    raw, calibrated = fit_validation_predictions("false"), fit_validation_predictions("true")
    logits = np.log(raw.filter(like="prob_").to_numpy(float))
    min_loss = minimize_scalar(lambda factor: log_loss(raw["truth"], softmax(factor * logits, 1)), bounds=(0.1, 5)).fun
    calibrated_loss = log_loss(calibrated["truth"], calibrated.filter(like="prob_"))
    assert calibrated_loss == pytest.approx(min_loss, abs=0.005)
    assert calibrated_loss < log_loss(raw["truth"], raw.filter(like="prob_")) - 0.005
    assert raw["prediction"].tolist() == calibrated["prediction"].tolist()


def test_input_requires_feature_columns_except_the_target(project):
    project.data["targets"] = ["valence"]
    project.data["features"] = {name: make_component("Columns", names=[name]) for name in ("valence", "arousal")}
    Path("rows.csv").write_text("id,arousal,split\nrated,0.5,new\nunrated,,\n")
    table = Predictor(project.fit().checkpoint).predict("rows.csv")
    assert table["valence"].notna().tolist() == [True, False]
    assert "'arousal'" in table["error"][1]
