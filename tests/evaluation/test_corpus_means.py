"""Tests of the scope ``all``, which is the mean of the scores within several corpora or test sets."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_reference_metric, make_component, make_rows, select_rows
from scipy import stats
from stored_runs import downgrade_run

import affectnet
from affectnet.evaluation.clusters import find_strata
from affectnet.evaluation.jackknife import ClassificationJackknife
from affectnet.evaluation.resampling import VALUE

CORPUS_NAMES = np.array(["north", "south", "east"])


@pytest.fixture
def project(project):
    """The feature ``site`` identifies the corpus, which explains most of both targets. ``a`` is weakly predictive."""
    rng, rows = np.random.default_rng(0), make_rows(360, 24)
    speakers = rows["speaker"].astype(int)
    corpora = speakers % 3
    rows[["x", "y"]] = np.c_[corpora == 0, corpora == 1] + rng.normal(0, 0.05, (360, 2))
    rows["valence"] = 2 * corpora + 0.7 * rows["a"] + rng.normal(0, 0.7, 360)
    class_indices = np.where(rng.random(360) < 0.7, corpora, rows.index // 120)
    rows["emotion"] = np.array(["anger", "joy", "sadness"])[class_indices]
    project.rows = rows.assign(origin=CORPUS_NAMES[corpora], gender=np.where(speakers % 2, "f", "m"))
    project.config["model"] = {"class_path": "LinearProbe"}
    project.data["targets"] = ["valence", "emotion"]
    project.data["features"] = {"site": make_component("Columns", names=["x", "y"])}
    return project


def use_named_manifests(project):
    project.data |= {"manifest": {}, "within_speakers": False}
    for name in CORPUS_NAMES.tolist():
        select_rows(project.rows, origin=name).to_csv(f"{name}.csv", index=False)
        project.data["manifest"][name] = {"manifest": f"{name}.csv", "scales": {"valence": [-5, 9]}}


def use_corpus_column(project):
    project.rows = project.rows.rename(columns={"origin": "Corpus"})


def use_test_sets(project):
    test_sets = project.rows.pop("origin").map(dict(zip(CORPUS_NAMES, ["test1", "test2", "test3"], strict=True)))
    project.rows["split"] = test_sets.where(project.rows["speaker"].astype(int) < 12, "train")


def compute_group_scores(metric, predictions, column):
    groups = predictions.groupby(column)
    return [compute_reference_metric(metric, rows["truth"], rows["prediction"]) for _, rows in groups]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configure", "scope_column"),
    [(use_named_manifests, "corpus"), (use_corpus_column, "corpus"), (use_test_sets, "test_set")],
)
def test_corpus_identifying_features_score_at_chance_level(project, capsys, configure, scope_column):
    project.rows = project.rows.assign(first=project.rows["valence"] + 0.1, second=project.rows["valence"] - 0.1)
    project.data["raters"] = {"valence": ["first", "second"]}
    configure(project)
    run = project.fit()
    output, result, overall_scope = capsys.readouterr().out, run.read_statistics("result"), {scope_column: "all"}
    assert result[scope_column][0] == "all"
    assert select_rows(run.read_statistics("raters"), **overall_scope)["test_all"].abs().max() < 0.2
    for row in select_rows(result, **overall_scope).itertuples():
        predictions = select_rows(run.predictions, target=row.target, split="test", fold="all")
        expected = np.mean(compute_group_scores(row.metric, predictions, scope_column))
        assert [row.value, run.get_score(row.metric, **overall_scope)] == pytest.approx([expected] * 2, abs=1e-6)
        assert row.baseline == pytest.approx(select_rows(result, metric=row.metric)["baseline"][1:].mean())
        assert row.low <= row.value <= row.high
        assert f"{row.value:.3f}" in output
        if row.metric in {"ccc", "wf1", "uar"}:
            assert abs(row.value - row.baseline) < 0.1
            assert compute_reference_metric(row.metric, predictions["truth"], predictions["prediction"]) > 0.6

    # A subgroup's score weights the corpora by their row counts.
    predictions = select_rows(run.predictions, target="valence", split="test", fold="all")
    predictions = select_rows(predictions.merge(project.rows[["id", "gender"]]), gender="f")
    scores = compute_group_scores("ccc", predictions, scope_column)
    expected = np.average(scores, weights=predictions.groupby(scope_column).size())
    subgroup = select_rows(run.read_statistics("groups"), target="valence", column="gender", label="f")
    assert subgroup["value"].item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_model_selection_uses_within_corpus_scores_in_current_and_migrated_runs(project):
    use_named_manifests(project)
    project.data["targets"] = ["valence"]
    project.data["features"]["a"] = make_component("Columns", names=["a"])
    project.config["study"]["subsets"] = "singles"
    run = project.run("ablate", "run")
    stored = affectnet.Run("run").statistics
    assert select_rows(stored["result"], corpus="all", metric="ccc")["features"].item() == "a"
    contributions = select_rows(stored["contributions"], corpus="all").set_index("feature")
    assert contributions["low"]["a"] > 0.05 > abs(contributions["value"]["site"])

    downgrade_run(run)
    for name, table in affectnet.Run("run").statistics.items():
        pd.testing.assert_frame_equal(table, stored[name], check_dtype=False, atol=1e-6)


def test_standard_error_of_two_corpus_mean_is_half_of_welch_error():
    rng, speakers = np.random.default_rng(0), np.arange(12).repeat(30)
    is_correct = rng.random(360) < rng.uniform(0.2, 0.9, 12)[speakers]
    jackknife = ClassificationJackknife(speakers, 2, strata=find_strata(pd.DataFrame({"corpus": speakers < 4})))
    estimate = jackknife.estimate_metrics(np.ones(360), is_correct)["accuracy"]
    first, second = np.split(is_correct.reshape(12, 30).mean(1), [4])
    welch_error = (first.mean() - second.mean()) / stats.ttest_ind(first, second, equal_var=False).statistic
    assert estimate[VALUE] == pytest.approx((first.mean() + second.mean()) / 2)
    assert jackknife.plan.compute_standard_error(estimate) == pytest.approx(welch_error / 2)


@pytest.mark.slow
@pytest.mark.parametrize("has_test_only_corpus", [False, True])
def test_transfer_scores_each_corpus_pair_once(project, has_test_only_corpus):
    use_named_manifests(project)
    project.data["targets"] = ["valence"]
    east_entry = project.data["manifest"].pop("east")
    if has_test_only_corpus:
        project.data["manifest"]["east"] = east_entry | {"test_only": True}
    run = project.run("transfer", "run")
    matrix = select_rows(run.read_statistics("result"), metric="rmse").set_index(["trained_on", "corpus"])["value"]
    expected_cells = [("others", "east")] if has_test_only_corpus else []
    assert [cell for cell in matrix.index if cell[0] == "others"] == expected_cells
    cross_corpus_mean = select_rows(run.read_statistics("transfer"), metric="rmse", figure="across")["value"].item()
    assert cross_corpus_mean == pytest.approx(matrix[[("north", "south"), ("south", "north"), *expected_cells]].mean())


def test_transfer_across_another_column_stratifies_by_corpus(project):
    project.data["targets"] = ["valence"]
    origins = project.rows[["id", "origin"]]
    use_corpus_column(project)
    run = project.run("transfer", "run", "--study.across", "gender")
    cell = {"trained_on": "f", "corpus": "m"}
    predictions = select_rows(run.predictions, split="test", fold="all", **cell).merge(origins)
    expected = pytest.approx(np.mean(compute_group_scores("ccc", predictions, "origin")), abs=1e-6)
    assert run.get_score("ccc", **cell) == expected
    assert select_rows(run.read_statistics("result"), metric="ccc", **cell)["value"].item() == expected
    assert select_rows(run.read_statistics("transfer"), metric="ccc")["value"].abs().max() < 0.2
