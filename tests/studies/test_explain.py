"""The coefficients and rules of ``explain``, checked against independent computations."""

import numpy as np
import pandas as pd
import pytest
from helpers import RunOutput, assert_results_match_predictions, assign_split, make_component, select_rows

from affectnet.cli import main


@pytest.fixture
def explain_runs(project):
    """The runs of ``explain`` by method."""
    project.rows = assign_split(project.rows)
    project.data["targets"] = ["valence", "emotion"]
    # This encoder has no named columns, so it must never be loaded.
    project.data["features"]["words"] = make_component("TextEncoder", model="nobody/nothing")
    main(project.write_arguments("explain", "--out", "run"))
    return {method: RunOutput(f"run/{method}") for method in ("linear", "tree")}


def test_coefficients_equal_least_squares_on_the_training_rows(project, explain_runs):
    run = explain_runs["linear"]
    assert_results_match_predictions(run)
    assert set(run.results["features"]) == {"ab", "c", "ab+c"}
    train, test = (select_rows(project.rows.assign(intercept=1), split=split) for split in ("train", "test"))
    columns = ["intercept", "a", "b", "c"]
    expected = np.linalg.lstsq(train[columns], train["valence"])[0]
    actual = select_rows(pd.read_csv("run/linear/coefficients.csv"), target="valence", features="ab+c")
    assert actual["column"].tolist() == ["(intercept)", "a", "b", "c"]
    np.testing.assert_allclose(actual["per_unit"], expected, atol=1e-3)
    np.testing.assert_allclose(actual["per_sd"][1:], expected[1:] * train[columns[1:]].std(ddof=0), atol=1e-3)

    predictions = select_rows(run.predictions, target="valence", features="ab+c", split="test", fold="all")
    expected_predictions = (test[columns] @ expected).clip(train["valence"].min(), train["valence"].max())
    np.testing.assert_allclose(predictions["prediction"].astype(float), expected_predictions, atol=1e-3)
    assert run.get_score("uar", target="emotion", features="ab") > 0.7


@pytest.mark.slow
def test_rules_reproduce_the_tree_predictions(project, explain_runs):
    run = explain_runs["tree"]
    assert_results_match_predictions(run)
    test = select_rows(project.rows, split="test").set_index("id")
    for target, dtype in (("valence", float), ("emotion", str)):
        rules = select_rows(pd.read_csv("run/tree/rules.csv"), target=target, features="ab")
        rule_predictions = pd.concat(
            pd.Series(rule.prediction, test.query(rule.rule.replace("ab.", "")).index) for rule in rules.itertuples()
        )
        stored = select_rows(run.predictions, target=target, features="ab", split="test", fold="all")
        expected = stored["prediction"].astype(dtype).tolist()
        assert rule_predictions[stored["id"]].astype(dtype).tolist() == pytest.approx(expected)
        assert rules["training_rows"].sum() == (project.rows["split"] == "train").sum()
    main(["compare", "run/linear", "run/tree"])


@pytest.mark.slow
def test_coefficients_have_opensmile_column_names_from_the_cache(project):
    project.add_audio()
    project.data["features"] = {"voice": make_component("OpenSmile")}
    main(project.write_arguments("extract"))
    main(project.write_arguments("explain", "--out", "run"))
    assert "F0semitoneFrom27.5Hz_sma3nz_amean" in set(pd.read_csv("run/linear/coefficients.csv")["column"])
