"""Tests of the detection of missing-value codes next to a rating scale, and of corpora on different scales."""

import numpy as np
import pytest
from helpers import make_component, make_rows

from affectnet import AffectData
from affectnet.errors import DataError
from affectnet.features import Columns

ROW_COUNT = 400
HAS_CODE = np.arange(ROW_COUNT) % 11 == 3
RATERS = ["ann", "bo", "cy"]


def make_ratings(low, high, decimals=0, seed=0):
    """Return rows whose valence and three raters' ratings follow the column a. The column c is noise."""
    rows, rng = make_rows(ROW_COUNT, seed=seed), np.random.default_rng(seed + 100)
    latent = rows[["a"]].to_numpy() * 0.9 + rng.normal(0, 0.45, (ROW_COUNT, 4))
    rows[["valence", *RATERS]] = ((low + high) / 2 + latent * (high - low) / 4.5).clip(low, high).round(decimals)
    return rows


def write_two_corpus_manifest(first_range, second_range):
    """Write one manifest whose column corpus has two values, each with 60 evenly spaced ratings."""
    ratings = np.r_[np.linspace(*first_range, 60), np.linspace(*second_range, 60)]
    make_rows(120).assign(corpus=np.repeat(["first", "second"], 60), valence=ratings).to_csv("rows.csv", index=False)
    return "rows.csv"


def load_valence(manifest, feature_column="a", **options):
    data = AffectData(manifest, {"valence": "regression"}, {"x": Columns([feature_column])}, **options)
    return data.load_corpus().values["valence"]


@pytest.mark.parametrize(
    ("low", "high", "code", "decimals", "feature_column"),
    [
        *[(1, high, 0, 0, "a") for high in (5, 7, 9)],
        *[(1, 5, code, 0, "a") for code in (6, 7, 9)],
        (0, 3, -1, 0, "a"),
        (1, 5, 0, 0, "c"),
        (1, 5, 0, 2, "c"),
        (1, 5, 6, 2, "c"),
    ],
)
def test_end_code_is_rejected_unless_declared(low, high, code, decimals, feature_column):
    rows = make_ratings(low, high, decimals)
    rows.loc[HAS_CODE, "valence"] = code
    with pytest.raises(DataError) as error:
        load_valence(rows, feature_column)
    assert [issue.row for issue in error.value.problems] == list(np.flatnonzero(HAS_CODE))
    np.testing.assert_array_equal(np.isnan(load_valence(rows, missing_values=[code])), HAS_CODE)
    np.testing.assert_array_equal(load_valence(rows, real_values={"valence": [code]}), rows["valence"])


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_end_code_is_detected_from_other_raters(layout):
    rows = make_ratings(1, 5).drop(columns="valence")
    rows.loc[HAS_CODE, "bo"] = 0
    options = {
        "wide": {"raters": {"valence": RATERS}},
        "long": {"ratings": rows.melt("id", RATERS, "rater", "valence")},
    }
    with pytest.raises(DataError) as error:
        load_valence(rows, "c", **options[layout])
    assert [issue.row for issue in error.value.problems] == list(np.flatnonzero(HAS_CODE))


def test_end_code_is_detected_from_extracted_features(project, capsys):
    project.add_audio()
    project.rows["valence"] = np.ceil(project.rows["b"].rank(pct=True) * 5).mask(HAS_CODE[:121], 0)
    project.data |= {"targets": {"valence": "regression"}, "trim_pauses": False, "normalize_level": False}
    project.data["features"] = {"pitch": make_component("custom_components.Loudness")}
    assert "data.missing_values: {valence: [0]}" in project.get_error(capsys)


@pytest.mark.parametrize("feature_column", ["a", "c"])
@pytest.mark.parametrize("scale", [(0, 5), (0, 7), (0, 10), (1, 6), (-1, 3)])
def test_real_scale_ends_are_accepted(scale, feature_column):
    rows = make_ratings(*scale)
    rows["mean"] = rows[RATERS].mean(axis=1)
    np.testing.assert_array_equal(load_valence(rows, feature_column, raters={"valence": RATERS}), rows["valence"])
    np.testing.assert_array_equal(load_valence(rows, feature_column, columns={"valence": "mean"}), rows["mean"])


@pytest.mark.parametrize("decimals", [0, 2])
@pytest.mark.parametrize(
    ("declared_scale", "actual_scale"),
    [([0, 100], [1, 5]), ([1, 7], [1, 5]), ([1, 9], [1, 7]), ([-1, 1], [0, 1]), ([-3, 3], [-1, 1])],
)
def test_corpus_must_match_inherited_scale(declared_scale, actual_scale, decimals):
    first, second = make_ratings(*declared_scale, decimals), make_ratings(*actual_scale, decimals, seed=1)
    with pytest.raises(DataError) as error:
        load_valence({"first": first, "second": second}, scales={"valence": declared_scale})
    assert [str(issue.file) for issue in error.value.problems] == ["data.manifest"]

    manifests = {"first": first, "second": {"manifest": second, "scales": {"valence": actual_scale}}}
    values = load_valence(manifests, scales={"valence": declared_scale})
    expected = np.interp(second["valence"], actual_scale, declared_scale)
    np.testing.assert_allclose(values[ROW_COUNT:], expected, atol=1e-9)


def test_narrower_range_on_declared_scale_is_accepted():
    first, second = make_ratings(1, 7, 2), make_ratings(2.8, 5.2, 2, seed=1)
    values = load_valence({"first": first, "second": second}, scales={"valence": [1, 7]})
    np.testing.assert_array_equal(values, np.r_[first["valence"], second["valence"]])


@pytest.mark.parametrize(
    ("scales", "entry_options"),
    [
        pytest.param([(1, 9), (1, 7)], {}, id="undeclared"),
        pytest.param([(0, 100), (1, 5)], {"scales": {"valence": [0, 100]}}, id="declared_incorrectly"),
    ],
)
def test_scale_mismatch_between_manifests_is_rejected(scales, entry_options):
    manifests = {
        f"corpus{index}": {"manifest": make_ratings(*scale), **entry_options} for index, scale in enumerate(scales)
    }
    with pytest.raises(DataError, match=rf"corpus1\D+1\D+{scales[1][1]}\b"):
        load_valence(manifests)


@pytest.mark.parametrize("second_range", [(1, 7), (-1, 1), (0, 100)])
@pytest.mark.parametrize("scales", [{}, {"valence": [-1, 100]}])
def test_scale_mismatch_within_corpus_column_is_rejected(second_range, scales):
    with pytest.raises(DataError) as error:
        load_valence(write_two_corpus_manifest((1, 5), second_range), scales=scales)
    (issue,) = error.value.problems
    assert issue.message.endswith(f" {second_range[1]}")


@pytest.mark.parametrize("ranges", [((1, 5), (1, 5)), ((1, 3), (3, 5)), ((1.2, 3.4), (1, 5))])
def test_different_ranges_within_corpus_column_are_accepted(ranges):
    assert len(load_valence(write_two_corpus_manifest(*ranges))) == 120


def test_entries_with_where_and_scales_rescale_one_manifest():
    path = write_two_corpus_manifest((1, 5), (1, 7))
    entries = {
        name: {"manifest": path, "where": {"corpus": name}, "scales": {"valence": [1, high]}}
        for name, high in (("first", 5), ("second", 7))
    }
    np.testing.assert_allclose(load_valence(entries), np.tile(np.linspace(1, 5, 60), 2), rtol=1e-6)


@pytest.mark.parametrize(("corpus", "expected_count"), [("second", 60), ("entry", 120)])
def test_where_matches_corpus_column_or_entry_name(corpus, expected_count):
    manifests = {"entry": write_two_corpus_manifest((1, 5), (1, 5))}
    assert len(load_valence(manifests, where={"corpus": corpus})) == expected_count
