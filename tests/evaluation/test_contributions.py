"""Tests of contributions.csv against the scores of the feature combinations, and of its display."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_component, select_rows
from stored_runs import downgrade_run

import affectnet
from affectnet.cli import main
from affectnet.derive import Rewrite, Spacy, SpectralGate, Whisper
from affectnet.evaluation.run_tables import list_transcribed_features
from affectnet.features import Columns, Context, Morphosyntax, OpenSmile, TextEncoder
from affectnet.features.pipeline.config import build_pipeline_config
from affectnet.features.vad.detection import NO_PREPROCESSING
from affectnet.io.config.class_paths import serialize
from affectnet.report.formatting import label_features
from affectnet.runs.migrations.run_directory import find_transcribed_features


@pytest.fixture
def project(project):
    """The feature ``words`` is a noisy copy of ``voice``, so it is predictive alone and redundant in combination."""
    project.rows["copy"] = project.rows["a"] + project.rows["c"]
    project.data["features"] = {
        "words": make_component("Columns", names=["copy"]),
        "voice": make_component("Columns", names=["a"]),
    }
    project.config["model"] = {"class_path": "LinearProbe"}
    return project


@pytest.mark.parametrize(("target", "metric", "sign"), [("valence", "rmse", -1), ("emotion", "wf1", 1)])
def test_contributions_are_gains_between_subset_scores(project, target, metric, sign):
    project.data["targets"] = [target]
    project.config["model"]["select_ratings_by"] = "rmse"
    run = project.run("ablate", "run")
    table = run.read_statistics("contributions").set_index(["feature", "kind"])
    chance_level = select_rows(run.read_statistics("result"), metric=metric)["baseline"].item()
    for feature, other_feature in (("words", "voice"), ("voice", "words")):
        alone = run.get_score(metric, features=feature) - chance_level
        unique = run.get_score(metric, features="words+voice") - run.get_score(metric, features=other_feature)
        expected = {"alone": sign * alone, "unique": sign * unique, "shapley": sign * (alone + unique) / 2}
        assert table["value"][feature].to_dict() == pytest.approx(expected, abs=1e-6)
    assert table["value"].between(table["low"], table["high"]).all()


@pytest.mark.slow
def test_headline_reports_unique_contribution_in_current_and_migrated_runs(project, capsys):
    run = project.run("ablate", "run")
    table = run.read_statistics("contributions").set_index(["feature", "kind"])
    words = table.loc["words"]
    assert words["low"]["alone"] > 0.2
    assert words["low"]["shapley"] > 0.1
    assert abs(words["value"]["unique"]) < 0.03
    summary = select_rows(run.read_statistics("summary"), features="words", metric="ccc")
    assert words.loc["alone", ["low", "high"]].tolist() == pytest.approx(summary.loc[0, ["low", "high"]].tolist())
    first_printed_table = capsys.readouterr().out.partition("rank")[0]
    for row in table.itertuples():
        assert f"{row.value:+z.3f}" in first_printed_table
        assert f"{row.low:.3f}" in first_printed_table

    downgrade_run(run)
    main(["report", "run"])
    page = (project.directory / "report.html").read_text().replace("−", "-")
    assert f"words adds {words['value']['unique']:+z.3f}" in page
    assert page.index("Contributions to test CCC") < page.index("<h2")
    exported = pd.read_csv("report_files/1-valence-contributions-to-test-ccc.csv", index_col="feature")
    np.testing.assert_allclose(exported.loc["words", ["alone", "unique", "Shapley"]], words["value"], atol=1e-9)


@pytest.mark.slow
def test_migrated_run_with_custom_metric_derives_contributions_from_stored_tables(project):
    metric = {"class_path": "sklearn.metrics.mean_absolute_error", "higher_is_better": False}
    project.config["model"] |= {"metrics": {"mae": metric}, "select_ratings_by": "mae"}
    run = project.run("ablate", "run")
    stored = affectnet.Run("run").statistics
    downgrade_run(run)
    derived = affectnet.Run("run").statistics
    pd.testing.assert_frame_equal(derived["result"], stored["result"])
    columns = ["target", "feature", "kind", "value"]
    pd.testing.assert_frame_equal(derived["contributions"][columns], stored["contributions"][columns], atol=1e-6)


def test_leave_one_out_study_has_only_unique_contributions(project):
    project.data["features"]["noise"] = make_component("Columns", names=["b"])
    table = project.run("ablate", "run", "--study.subsets", "leave_one_out").read_statistics("contributions")
    assert table[["feature", "kind"]].to_numpy().tolist() == [[name, "unique"] for name in ("words", "voice", "noise")]


def test_transcribed_features_are_traced_through_steps_and_contexts():
    steps = {
        "clean": SpectralGate(),
        "asr": Whisper(input="clean"),
        "parse": Spacy("model", input="standard"),
        "standard": Rewrite("model", "Standardise: {text}", input="asr"),
        "edited": Rewrite("model", "Standardise: {text}"),
    }
    features = {
        "asr_words": TextEncoder("model", input="asr"),
        "syntax": Morphosyntax(),
        "asr_context": Context("asr_words"),
        "voice": OpenSmile(input="clean"),
        "words": TextEncoder("model", input="edited"),
        "word_context": Context("words"),
        "table": Columns(["a"]),
    }
    expected = ["asr_words", "syntax", "asr_context"]
    assert list_transcribed_features(build_pipeline_config(features, steps, NO_PREPROCESSING)) == expected
    config = serialize({"features": features, "derive": steps})
    assert find_transcribed_features(config, ["text", "asr", "standard", "edited"]) == expected
    rows = pd.DataFrame({"feature": ["asr_words", "voice"], "transcribed": [True, False]})
    assert label_features(rows).tolist() == ["asr_words †", "voice"]
