"""``transfer`` compared with separate fits and with scikit-learn's metrics, and checked for leakage."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_reference_metric, make_component, select_rows
from multi_corpus import concatenate_corpora, make_corpora, use_corpora

import affectnet
from affectnet.evaluation.clusters import find_strata
from affectnet.evaluation.jackknife import ClassificationJackknife

CORPUS_NAMES = ["north", "south", "east"]


def select_test_predictions(run, **filters):
    return select_rows(run.predictions, split="test", fold="all", **filters)


def assert_same_probabilities(actual, expected):
    np.testing.assert_allclose(actual.filter(like="prob_"), expected.filter(like="prob_"), atol=1e-5)


@pytest.mark.slow
def test_every_cell_has_a_score_and_interval_and_the_report_lists_transferable_features(project, capsys):
    corpora = make_corpora()
    # The columns d, e and f predict the emotion within each corpus, but each corpus permutes them differently.
    for shift, rows in enumerate(corpora.values()):
        class_indices = np.where(rows["a"] > 0, 0, np.where(rows["b"] > 0, 1, 2))
        noise = np.random.default_rng(0).normal(0, 0.2, (len(rows), 3))
        rows[["d", "e", "f"]] = np.eye(3)[(class_indices + shift) % 3] + noise
    all_rows = concatenate_corpora(use_corpora(project, corpora))
    project.data["features"]["local"] = make_component("Columns", names=["d", "e", "f"])
    run = project.run("transfer", "run", "--report", "true", "--trainer.max_epochs", 8)

    results = run.read_statistics("result")
    cells = select_test_predictions(run, features="ab+local").groupby(["trained_on", "corpus"])
    assert set(cells.groups) == {(source, corpus) for source in [*CORPUS_NAMES, "others"] for corpus in CORPUS_NAMES}
    for (source, corpus), predictions in cells:
        assert list(predictions["id"]) == list(all_rows["id"][all_rows["corpus"] == corpus])
        expected_uar = compute_reference_metric("uar", predictions["truth"], predictions["prediction"])
        scope = {"trained_on": source, "corpus": corpus}
        assert run.get_score("uar", features="ab+local", **scope) == pytest.approx(expected_uar)
        (result,) = select_rows(results, metric="uar", **scope).itertuples()
        assert result.value == pytest.approx(expected_uar)
        assert result.low <= result.value + 1e-9
        assert expected_uar <= result.high + 1e-9

    means = select_rows(run.read_statistics("transfer"), metric="uar").set_index(["features", "figure"])
    held_out = select_rows(run.results, features="ab", trained_on="others", split="test", fold="all", metric="uar")
    assert means.loc[("ab", "across"), "value"] == pytest.approx(held_out["value"].mean())
    assert means.loc[("ab", "across"), "low"] > 1 / 3 > means.loc[("local", "across"), "value"]
    assert means.loc[("local", "change"), "high"] < 0
    html = (run.directory / "report.html").read_text()
    assert "Above chance on an unseen corpus: ab." in html
    assert "Not significantly above chance: local." in html
    assert "others" in capsys.readouterr().out


def test_matrix_row_equals_a_fit_on_that_corpus(project):
    corpora = use_corpora(project)
    run = project.run("transfer", "run")
    project.data["manifest"] = "north.csv"
    fit = project.fit("fit")
    within_corpus = select_test_predictions(run, trained_on="north", corpus="north")
    assert_same_probabilities(within_corpus, select_test_predictions(fit))
    expected = affectnet.Predictor(fit.checkpoint).predict(corpora["east"].rename(columns={"actor": "speaker"}))
    assert_same_probabilities(select_test_predictions(run, trained_on="north", corpus="east"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("center", [None, "speaker"])
def test_held_out_corpus_equals_a_test_only_fit_and_affects_no_other_cell(project, center):
    project.data["center"] = center
    use_corpora(project)
    original = project.run("transfer", "original")
    use_corpora(project, make_corpora(offset=30), test_only=True)
    shifted, fit = project.run("transfer", "shifted"), project.fit()
    held_out = select_test_predictions(shifted, trained_on="others", corpus="east")
    assert_same_probabilities(held_out, select_test_predictions(fit))
    pd.testing.assert_frame_equal(
        *(select_test_predictions(run, trained_on="north", corpus="south") for run in (original, shifted))
    )


@pytest.mark.slow
def test_within_speaker_training_ignores_a_speaker_confound(project):
    corpora = make_corpora()
    for name, rows in corpora.items():
        # Half of the speakers are mostly joyful, and column c identifies them. In east it identifies the others.
        is_joyful = np.arange(len(rows)) % 2 == 0
        rows["a"] += np.where(is_joyful, 0.8, -0.8)
        rows["label" if name == "east" else "emotion"] = np.where(rows["a"] > 0, "joy", "anger")
        rows["a"] += np.random.default_rng(0).normal(0, 1, len(rows))
        rows["c"] = rows["c"] + 3 * (is_joyful != (name == "east"))
    use_corpora(project, corpora, test_only=True)
    project.data["targets"] = {"emotion": ["anger", "joy"]}
    project.data["features"] = {"ac": make_component("Columns", names=["a", "c"])}
    project.config["trainer"]["max_epochs"] = 10
    enabled = project.fit("enabled", "--report", "true")
    disabled = project.fit("disabled", "--data.within_speakers", "false")
    assert enabled.get_score("uar", corpus="east") > disabled.get_score("uar", corpus="east") + 0.05
    assert "speaker normalisation" in (enabled.directory / "report.html").read_text()


@pytest.mark.slow
def test_test_corpus_does_not_affect_the_models_of_other_corpora(project):
    corpora = use_corpora(project)
    original = project.run("transfer", "original")
    east = corpora["east"]
    east["label"] = east["label"].to_numpy()[::-1]
    east.loc[30:, "a"] += 100
    use_corpora(project, corpora)
    perturbed = project.run("transfer", "perturbed")
    expected, actual = (
        select_test_predictions(run, corpus="east").query("trained_on != 'east' and id < 'u030'").filter(like="prob_")
        for run in (original, perturbed)
    )
    assert len(expected) == 90
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
def test_test_only_corpus_is_never_a_training_set(project):
    use_corpora(project, test_only=True)
    project.data["targets"] = ["valence"]
    run = project.run("transfer", "run", "--report", "true")
    assert set(run.predictions["trained_on"]) == {"north", "south", "others"}
    assert set(select_test_predictions(run)["corpus"]) == set(CORPUS_NAMES)
    assert "On the 2 that both cover" in (run.directory / "report.html").read_text()
    assert "east" not in set(select_rows(run.predictions, split="val")["corpus"])


@pytest.mark.slow
def test_cross_lingual_folds_are_speaker_independent_if_languages_share_speakers(project):
    rows = project.rows
    rows["language"] = (["de", "PL", "pl"] * 41)[:121]
    rows.loc[rows["speaker"].isin(["00", "01"]), "language"] = "fi"
    run = project.run("transfer", "run", "--study.across", "language", "--report", "true")
    assert set(run.predictions["trained_on"]) == {"fi", "de", "pl", "others"}
    for _, predictions in select_test_predictions(run, features="ab+c").groupby("trained_on"):
        assert sorted(predictions["id"]) == list(rows["id"])

    data = affectnet.AffectData(rows, ["valence"], {"a": affectnet.features.Columns(["a"])})
    for training_set, corpus in data.copy_for_transfer("language").validate_corpus().training_sets.items():
        for fold in corpus.splits.folds:
            development, test = rows.iloc[fold.development], rows.iloc[fold.test]
            assert set(development["speaker"]).isdisjoint(test["speaker"])
            training_languages = set(development["language"].str.lower())
            if training_set.held_out:
                assert training_languages.isdisjoint(test["language"].str.lower())
            else:
                assert training_languages == {training_set.trained_on}


def test_transfer_rejects_a_single_corpus(project, capsys):
    assert "data.manifest" in project.get_error(capsys, command="transfer")


def test_interval_of_the_mean_over_corpora_has_nominal_coverage():
    rng = np.random.default_rng(0)
    speaker_corpora = np.repeat([0, 1, 2], [5, 10, 30])
    corpus_accuracies = np.array([0.8, 0.5, 0.6])
    mean_accuracies = corpus_accuracies[speaker_corpora]
    speakers, targets = np.arange(45).repeat(20), np.arange(900) % 2
    strata = find_strata(pd.DataFrame({"corpus": speaker_corpora[speakers]}))
    jackknife = ClassificationJackknife(speakers, 2, strata=strata)
    is_covered = []
    for _ in range(400):
        is_correct = rng.random(900) < rng.uniform(mean_accuracies - 0.2, mean_accuracies + 0.2)[speakers]
        estimate = jackknife.estimate_metrics(targets, np.where(is_correct, targets, 1 - targets))["uar"]
        interval = jackknife.compute_score_interval(estimate, "uar", 0.5)
        is_covered.append(interval["low"] <= corpus_accuracies.mean() <= interval["high"])
    assert 0.92 <= np.mean(is_covered) <= 0.98
