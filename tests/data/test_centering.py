"""Speaker and corpus normalisation with ``data.center``, in training and in prediction."""

import numpy as np
import pandas as pd
import pytest
from helpers import assign_split, make_component, select_rows
from multi_corpus import make_corpora, use_corpora

import affectnet
from affectnet.cli import main
from affectnet.data import sources
from affectnet.features import Columns


def add_speaker_offsets(rows):
    offsets = np.random.default_rng(1).normal(0, 4, rows["speaker"].nunique())
    return rows.assign(a=rows["a"] + offsets[pd.factorize(rows["speaker"])[0]])


@pytest.mark.parametrize("max_bytes", [1 << 30, 0], ids=["in memory", "streamed"])
def test_centering_subtracts_shrunken_speaker_means(project, monkeypatch, max_bytes):
    monkeypatch.setattr(sources, "MAX_IN_MEMORY_BYTES", max_bytes)
    rows = add_speaker_offsets(project.rows).assign(c=0.1)
    rows.loc[::5, "b"] = np.nan
    data = affectnet.AffectData(rows, ["valence"], {"abc": Columns(["a", "b", "c"])}, center="speaker")
    values = rows[["a", "b", "c"]]
    by_speaker = (values - values.mean()).groupby(rows["speaker"])
    expected = values - by_speaker.transform("sum") / (by_speaker.transform("count") + 4)
    np.testing.assert_allclose(data.extract_features().source.read_rows(np.arange(121)), expected, atol=1e-5)


def test_centering_removes_offsets_and_matches_in_fit_test_and_predict(project):
    project.rows = assign_split(add_speaker_offsets(project.rows))
    project.config["trainer"]["max_epochs"] = 20
    baseline, run = project.fit("baseline"), project.fit("run", "--data.center", "speaker", "--report", "true")
    assert run.get_score("ccc") > baseline.get_score("ccc") + 0.15
    (note_index,) = run.provenance["note_codes"]["centering_reads_test_inputs"]
    assert run.provenance["notes"][note_index].partition(". ")[2] in (run.directory / "report.html").read_text()
    test_run = project.run("test", "tested", "--ckpt_path", run.checkpoint)
    assert test_run.get_score("ccc") == pytest.approx(run.get_score("ccc"))

    expected = select_rows(run.predictions, split="test", fold="all")["prediction"]
    new_rows = project.rows.query("split == 'test'").drop(columns=["split", "valence"])
    affectnet.export(run.checkpoint, "export")
    for model_path in (run.checkpoint, "export"):
        table = affectnet.Predictor(model_path).predict(new_rows)
        np.testing.assert_allclose(table["valence"], expected, rtol=1e-5)
        assert (table["centered_on"] == 11).all()

    # A row without a speaker is a group by itself, so its prediction does not depend on the other rows.
    predictor, anonymous_rows = affectnet.Predictor(run.checkpoint), new_rows.drop(columns="speaker")
    anonymous_table = predictor.predict(anonymous_rows)
    assert (anonymous_table["centered_on"] == 1).all() and anonymous_table["valence"].std() > 1
    assert predictor.predict(anonymous_rows[:1])["valence"].item() == pytest.approx(anonymous_table["valence"][0])
    prefixed_rows = anonymous_rows.assign(id=new_rows["speaker"] + "_" + new_rows["id"])
    prefixed_table = predictor.predict(prefixed_rows, speaker_pattern="^(..)_")
    np.testing.assert_allclose(prefixed_table["valence"], table["valence"], rtol=1e-5)


@pytest.mark.slow
def test_test_corpus_is_centered_separately_from_training_rows(project):
    project.data["center"] = "corpus"
    runs = []
    for offset in (0, 5):
        use_corpora(project, make_corpora(offset), test_only=True)
        runs.append(project.fit(f"run{offset}", "--trainer.max_epochs", 10))
    pd.testing.assert_frame_equal(*(select_rows(run.predictions, split="val") for run in runs))
    baseline = project.fit("baseline", "--trainer.max_epochs", 10, "--data.center", "null")
    assert runs[1].get_score("uar", corpus="east") > 0.6 > 0.45 > baseline.get_score("uar", corpus="east")


def test_target_confounded_with_speaker_is_reported(project, capsys):
    project.data |= {"targets": ["emotion"], "center": "speaker"}
    main(project.write_arguments("check"))
    assert "data.center" not in capsys.readouterr().out
    project.rows["emotion"] = np.array(["joy", "anger", "sadness"])[project.rows["speaker"].astype(int) % 3]
    main(project.write_arguments("check"))
    output = capsys.readouterr().out
    assert "100% of emotion" in output and "data.center" in output
    assert "centering_removes_target" in project.fit().provenance["note_codes"]


def test_centering_rejects_onnx_export_and_manifests_without_speakers(project, capsys, tiny):
    project.data |= {"center": "speaker", "features": {"words": make_component("TextEncoder", model=tiny("bert"))}}
    with pytest.raises(affectnet.InputError, match=r"data\.center"):
        affectnet.export(project.fit().checkpoint, "export", onnx=True)
    project.rows.pop("speaker")
    message = project.get_error(capsys)
    assert "data.center" in message and "'speaker'" in message and "manifest.csv" in message
