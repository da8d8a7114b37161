"""Subgroup, rater and speaker tables, from a run's statistics to its report and the terminal."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_reference_ccc, compute_reference_metric, make_rows, select_rows

import affectnet
from affectnet.cli import main
from affectnet.evaluation.statistics import compute_statistics
from affectnet.runs.directory import RunDirectory


def recompute_statistics(run, test_rows):
    """Replace the test rows of ``run``, and return the statistics that follow from them."""
    directory = RunDirectory(run.directory)
    test_rows.to_parquet(directory.test_rows_path)
    return compute_statistics(directory, directory.read_table(directory.results_path))


@pytest.mark.slow
def test_subgroups_and_reliability_are_stored_and_recomputed_if_missing(project):
    rows, rng = project.rows, np.random.default_rng(0)
    for rater, target in {"anna": "valence", "ben": "valence", "cy": "arousal", "di": "arousal"}.items():
        rows[rater] = (rows[target].rank(pct=True) * 4 + rng.normal(0, 0.5, 121)).round().clip(0, 4)
    rows["room"] = np.where(rows["speaker"] < "05", "=1+1", "007")
    project.data["raters"] = {"valence": ["anna", "ben"]}
    run = project.fit()
    statistics = affectnet.Run(run.directory).statistics
    assert set(statistics["groups"]["column"]) == {"speaker", "emotion", "room"}
    rooms = select_rows(statistics["groups"], column="room")
    assert rooms[["label", "rows", "speakers"]].to_numpy().tolist() == [["007", 66, 6], ["=1+1", 55, 5]]
    assert "'=1+1" in (run.directory / "statistics/groups.csv").read_text()
    assert statistics["reliability"]["metric"].tolist() == ["alpha_interval", "icc_single", "icc_average"]
    assert "speakers" not in statistics

    for name in ("groups", "reliability"):
        (run.directory / f"statistics/{name}.csv").unlink()
    main(["report", "run"])
    reported_rooms = pd.read_csv("report_files/1-valence-by-room.csv")
    np.testing.assert_allclose(
        reported_rooms[["CCC", "low", "gap", "p (Holm)"]], rooms[["value", "low", "gap", "p_holm"]]
    )
    reported_reliability = pd.read_csv("report_files/1-valence-inter-rater-reliability.csv")
    np.testing.assert_allclose(reported_reliability["value"], statistics["reliability"]["value"])


@pytest.mark.slow
def test_votes_outside_the_classes_stay_distinct_and_anonymous_ratings_give_only_reliability(project):
    project.data["targets"] = ["emotion"]
    run = project.fit()
    rows = pd.read_parquet(run.directory / "test_rows.parquet")
    # The indices 3 and 4 stand for labels outside the three classes.
    first_rater = np.where(rows.index < 30, 3 + rows.index % 2, rows["truth"])
    second_rater = np.where(rows.index < 20, 3, rows["truth"])
    named = recompute_statistics(run, rows.assign(**{"rater:x": first_rater, "rater:y": second_rater}))
    labels = select_rows(run.predictions, split="test", fold="all").set_index("id")["prediction"][rows["id"]]
    predictions = labels.map(run.provenance["classes"]["emotion"].index)
    score = named["raters"]["test_all"][0]
    assert score == pytest.approx(compute_reference_metric("wf1", first_rater, predictions))
    assert named["agreement"]["value"].item() == pytest.approx(
        compute_reference_metric("wf1", second_rater, first_rater)
    )
    main(["report", "run"])
    assert pd.read_csv("report_files/1-emotion-against-each-rater.csv")["the model"][0] == pytest.approx(score)

    anonymous_columns = {"rating:1": second_rater, "rating:2": first_rater, "rating:3": np.nan}
    anonymous = recompute_statistics(run, rows.assign(**anonymous_columns))
    pd.testing.assert_frame_equal(anonymous["reliability"], named["reliability"])
    assert not {"raters", "agreement"} & set(anonymous)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "ablate"])
def test_leave_one_speaker_out_lists_each_speaker_within_80_columns(project, capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    rows = make_rows(180, 30)
    speaker_names = rows["speaker"].replace({"01": "[bold]=Ann"})
    project.rows = rows.assign(speaker=speaker_names, fold=rows["speaker"])
    project.report = "true"
    run = project.run(command, "run", "--trainer.max_epochs=1")
    output = capsys.readouterr().out
    speakers = affectnet.Run(run.directory).statistics["speakers"]
    assert set(speakers["speaker"]) == set(speaker_names)

    score_tables, _, speaker_table = output[output.index("\nvalence") :].partition("of each speaker")
    lines = (score_tables + speaker_table.partition("\n\n\n")[0]).splitlines()
    assert max(len(line) for line in lines if line.startswith((" ", "Selected"))) <= 80
    assert "…" not in output
    for row in speakers.itertuples():
        assert f"{row.speaker} 6 {row.value:.3f}" in " ".join(output.split())
    html = (run.directory / "report.html").read_text("utf-8")
    assert "Each speaker" in html
    assert "(LOSO) cross-validation" in html
    if command == "fit":
        first_speaker = (
            select_rows(run.predictions, split="test", fold="all").merge(rows, on="id").query("speaker == '00'")
        )
        expected = compute_reference_ccc(first_speaker["truth"], first_speaker["prediction"])
        assert speakers["value"][0] == pytest.approx(expected)
