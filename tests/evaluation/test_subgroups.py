"""Tests of subgroup scores against SciPy and simulation, and of the detection of annotation columns."""

import numpy as np
import pandas as pd
import pytest
from helpers import select_rows
from scipy import stats
from statsmodels.stats.multitest import multipletests

from affectnet.cli import main
from affectnet.data.targets import make_target
from affectnet.evaluation.jackknife import create_jackknife
from affectnet.evaluation.subgroups import GAP_COLUMNS, AnnotationColumnDetector, compare_subgroups

VALENCE, EMOTION = make_target("valence", []), make_target("emotion", ["a", "b", "c"])


def sample_rows(rng, speakers, labels, target, error_scale=0.7, speaker_sd=0.5):
    """Return test rows with speaker effects in targets and errors. Subgroups differ only through ``error_scale``."""
    speaker_effects = speaker_sd * rng.normal(size=(2, speakers.max() + 1))[:, speakers]
    latent, errors = speaker_effects + rng.normal(size=(2, len(speakers)))
    values = np.stack([latent, latent + error_scale * errors])
    targets, predictions = np.digitize(values, [-0.2, 0.8]).astype(float) if target.classes else values
    return pd.DataFrame({"truth": targets, "prediction": predictions, "cluster": speakers, "label": labels})


@pytest.mark.parametrize("shares_speakers", [False, True])
def test_accuracy_gap_matches_welch_or_paired_t_test(shares_speakers):
    speakers = np.repeat(np.arange(12), 40)
    labels = np.arange(480) % 2 if shares_speakers else speakers < 5
    rows = sample_rows(np.random.default_rng(0), speakers, labels, EMOTION, error_scale=0.5 + labels, speaker_sd=1.5)
    accuracies = (rows["truth"] == rows["prediction"]).groupby([labels, speakers]).mean()
    samples = [values.to_numpy() for _, values in accuracies.groupby(level=0)]
    expected = stats.ttest_rel(*samples) if shares_speakers else stats.ttest_ind(*samples, equal_var=False)
    table = compare_subgroups(rows, EMOTION, "accuracy")
    assert table["speakers"].tolist() == ([12, 12] if shares_speakers else [7, 5])
    assert table["p_holm"].tolist() == pytest.approx([expected.pvalue] * 2)
    assert table.loc[0, ["gap_low", "gap_high"]].tolist() == pytest.approx(expected.confidence_interval())


def test_gaps_exclude_subgroups_without_interval():
    speakers = np.repeat(np.arange(19), 20)
    labels = np.digitize(speakers, [4, 10, 16])  # 4, 6, 6 and 3 speakers.
    rows = sample_rows(np.random.default_rng(0), speakers, labels, VALENCE, np.where(labels == 1, 2.0, 0.5))
    table, first_subgroup = compare_subgroups(rows, VALENCE, "ccc"), rows[labels == 0]
    jackknife = create_jackknife(VALENCE, first_subgroup["cluster"].to_numpy())
    estimates = jackknife.estimate_metrics(first_subgroup["truth"].to_numpy(), first_subgroup["prediction"].to_numpy())
    expected_interval = jackknife.compute_score_interval(estimates["ccc"], "ccc", 0)
    assert table.loc[0, ["low", "high"]].to_dict() == pytest.approx(expected_interval)
    assert table["gap"][1] == pytest.approx(table["value"][1] - table["value"][[0, 2]] @ [0.4, 0.6])
    np.testing.assert_allclose(table["p_holm"][:3], multipletests(table["p"][:3], method="holm")[1])
    assert table["p_holm"][1] < 0.05
    assert table.loc[3, ["low", "high", *GAP_COLUMNS]].isna().all()
    assert "4 speakers" in table["note"][3]


def test_small_error_free_subgroup_is_not_significant():
    targets, speakers = np.arange(412) % 3.0, np.arange(412) // 3
    rows = pd.DataFrame({"truth": targets, "cluster": speakers, "label": speakers < 4})
    rows["prediction"] = np.where((rows.index > 12) & (rows.index % 10 == 0), (targets + 1) % 3, targets)
    assert (compare_subgroups(rows, EMOTION, "accuracy")["p"] > 0.2).all()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "metric", "shares_speakers"), [(VALENCE, "ccc", False), (EMOTION, "wf1", True)])
def test_gap_test_controls_false_positive_rate(target, metric, shares_speakers):
    rng, speakers = np.random.default_rng(0), np.repeat(np.arange(10), [8, 40, 15, 60, 20, 30, 30, 10, 70, 25])
    labels = np.arange(len(speakers)) % 2 if shares_speakers else speakers < 4
    tables = (compare_subgroups(sample_rows(rng, speakers, labels, target), target, metric) for _ in range(200))
    assert np.mean([table["p_holm"].min() < 0.05 for table in tables]) <= 0.07


def test_annotation_columns_are_detected_by_name_or_agreement():
    rng, speakers = np.random.default_rng(0), np.arange(400) % 20
    arousal, emotions = rng.normal(size=400), rng.choice(["glad", "sad", "calm"], 400)

    def sample_ratings():
        return (3 + arousal + rng.normal(0, 0.8, 400)).round().clip(1, 5).astype(int)

    def sample_votes():
        return np.where(rng.random(400) < 0.6, emotions, rng.choice(["glad", "sad", "calm", "other"], 400))

    annotations = {
        "anna": sample_ratings(),
        "ben": np.where(speakers < 8, sample_ratings().astype(str), ""),
        "jk": sample_votes(),
        "mm": sample_votes(),
        **{name: rng.integers(1, 6, 400) for name in ("r1", "r2", "Valence_x", "annotator")},
        "sparse": np.where(np.arange(400) < 5, sample_ratings().astype(str), ""),
    }
    takes = rng.integers(1, 4, 400)
    attributes = {
        "gender": speakers % 2,
        "session": speakers // 4,
        "room": speakers // 5,
        "take": takes,
        "repeat": takes,
        "style": rng.choice(["read", "free"], 400),
        "encoder": rng.choice(["opus", "wav"], 400),
    }
    details = pd.DataFrame(annotations | attributes).astype(str)
    detector = AnnotationColumnDetector(details, ["valence"], speakers)
    assert list(filter(detector.is_annotation_column, details)) == list(annotations)


@pytest.mark.slow
def test_spelling_variants_form_one_subgroup(project):
    labels = np.where(project.rows["speaker"] < "05", "F", "Non binary")
    transforms = [str, str, str, str.lower, str.upper, lambda text: text.replace(" ", "\u00a0 ") + "\u200b"]
    project.rows["gender"] = [transforms[index % 6](label) for index, label in enumerate(labels)]
    run = project.fit("run", "--trainer.max_epochs", 1)
    expected = [["F", 55], ["Non binary", 66]]
    subgroups = select_rows(run.read_statistics("groups"), column="gender")
    assert subgroups[["label", "rows"]].to_numpy().tolist() == expected
    main(["report", "run", "--by", "gender"])
    assert pd.read_csv("report_files/1-valence-by-gender.csv")[["value", "rows"]].to_numpy().tolist() == expected
