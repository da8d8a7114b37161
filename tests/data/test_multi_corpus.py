"""Runs on several corpora, and the keys that harmonise and filter their rows."""

import numpy as np
import pytest
from helpers import assign_split, compute_reference_metric, make_component, select_rows
from multi_corpus import CLASSES, concatenate_corpora, make_corpora, use_corpora
from pandas.testing import assert_frame_equal
from split_assertions import parse_integers

import affectnet
from affectnet.cli import main
from affectnet.features import Columns


def get_pooled_predictions(run):
    return select_rows(run.predictions, split="test", fold="all")


def get_fold_predictions(run):
    return run.predictions.query("split == 'test' and fold != 'all'")


def assert_speaker_note(run, code, expected_counts):
    assert code in run.provenance["note_codes"]
    assert parse_integers(run.provenance["speakers"]) == expected_counts


def assert_contains_all(text, *terms):
    assert all(term in text for term in terms), text


def test_each_corpus_has_separate_speakers_and_scores(project):
    expected_rows = concatenate_corpora(use_corpora(project))
    project.report = "true"
    run = project.fit()
    rows = get_pooled_predictions(run).merge(expected_rows, on=["corpus", "id"], validate="1:1")
    assert len(rows) == len(expected_rows) == len(get_pooled_predictions(run))
    assert (rows["truth"] == rows["emotion"]).all()
    scores = {
        corpus: compute_reference_metric("uar", corpus_rows["truth"], corpus_rows["prediction"])
        for corpus, corpus_rows in rows.groupby("corpus")
    }
    for corpus, uar in (scores | {"all": sum(scores.values()) / 3}).items():
        assert run.get_score("uar", corpus=corpus) == pytest.approx(uar)
        (result,) = select_rows(run.read_statistics("result"), corpus=corpus, metric="uar").itertuples()
        assert result.low < result.value == pytest.approx(uar) and uar < result.high
    fold_rows = get_fold_predictions(run).merge(expected_rows, on=["corpus", "id"])
    assert (fold_rows.groupby(["corpus", "speaker"])["fold"].nunique() == 1).all()
    assert (fold_rows.groupby("fold")["corpus"].nunique() == 3).all()
    assert_speaker_note(run, "speaker_independent", [18])
    assert any("8 rows of south" in note and "8 boredom" in note for note in run.provenance["notes"])
    assert "by corpus" in (run.directory / "report.html").read_text().lower()


@pytest.mark.slow
def test_dataframes_match_the_cli_and_store_a_reproducible_config(project):
    corpora = use_corpora(project)
    east = project.data["manifest"]["east"] | {"manifest": corpora["east"]}
    settings = {key: project.data[key] for key in ("targets", "relabel", "other_labels", "seeds", "batch_size")}
    data = affectnet.AffectData(corpora | {"east": east}, features={"ab": Columns(["a", "b"])}, **settings)
    model = affectnet.AffectModel(**project.config["model"])
    run = affectnet.fit(data, model, out="python", trainer=project.config["trainer"], report=False)
    main(["fit", "--config", "python/config.yaml", "--out", "reproduced", "--report", "false"])
    for directory in (project.fit().directory, "reproduced"):
        assert_frame_equal(run.results, affectnet.Run(directory).results)
    assert len(run.predictor.predict(corpora["north"])) == 90


@pytest.mark.slow
def test_test_only_corpus_does_not_affect_training(project):
    corpora = use_corpora(project, test_only=True)
    first = project.fit("first")
    assert set(first.predictions.query("split == 'test'")["corpus"]) == {"east"}
    assert set(first.predictions.query("split == 'val'")["corpus"]) == {"north", "south"}
    corpora["east"] = corpora["east"].assign(label=corpora["east"]["label"].to_numpy()[::-1], split="Test")
    use_corpora(project, corpora)
    second = project.fit("second")
    assert_frame_equal(first.predictions.drop(columns="truth"), second.predictions.drop(columns="truth"))
    test_run = project.run("test", "tested", "--ckpt_path", second.checkpoint)
    assert test_run.get_score("uar", corpus="east") == pytest.approx(second.get_score("uar", corpus="east"))


@pytest.mark.slow
def test_corpus_without_speakers_is_cross_validated_with_a_note(project):
    corpora = make_corpora()
    corpora["north"] = corpora["north"].drop(columns="speaker")
    use_corpora(project, corpora)
    run = project.fit()
    assert select_rows(run.predictions, corpus="north", split="test")["fold"].nunique() == 6
    assert_speaker_note(run, "speakers_unknown", [90])


def test_issue_names_the_file_and_row_of_its_corpus(project, capsys):
    corpora = make_corpora()
    corpora["south"]["a"] = corpora["south"]["a"].astype(object).mask(corpora["south"].index == 4, "high")
    corpora["north"].loc[7, "speaker"] = ""
    use_corpora(project, corpora)
    assert_contains_all(
        project.get_error(capsys), "south.csv, row 6:", "'high'", "north.csv, row 9: id 'u007'", "speaker"
    )


def test_other_label_is_reported_once_with_its_settings(project, capsys):
    use_corpora(project)
    message = project.get_error(capsys, "--data.other_labels", "error")
    assert message.startswith("1 ")
    assert_contains_all(message, "'boredom'", "'emotion'", " 7 ", "data.other_labels", "data.relabel")


def test_different_label_sets_are_rejected(project, capsys):
    use_corpora(project)
    project.data |= {"targets": ["emotion"], "relabel": {}}
    assert_contains_all(project.get_error(capsys), "south", "Angry, JOY, boredom, sadness")


def test_row_with_dropped_label_remains_for_other_targets(project):
    project.data |= {"targets": {"emotion": ["joy", "anger"], "valence": "auto"}, "other_labels": "drop"}
    row_counts = get_pooled_predictions(project.fit())["target"].value_counts()
    assert row_counts.to_dict() == {"valence": 121, "emotion": (project.rows["emotion"] != "sadness").sum()}


@pytest.mark.slow
def test_different_rating_scales_are_rejected_unless_declared(project, capsys):
    corpora = make_corpora()
    expected_rows = concatenate_corpora(corpora)
    corpora["east"]["valence"] = 5 - corpora["east"]["valence"] / 25
    use_corpora(project, corpora)
    project.data["targets"] = ["valence"]
    assert_contains_all(project.get_error(capsys), "valence", "scales")
    project.data["scales"] = {"valence": [0, 100]}
    project.data["manifest"]["east"]["scales"] = {"valence": [3, 1]}
    assert_contains_all(project.get_error(capsys), "east.parquet, row", "3 to 1")
    project.data["manifest"]["east"]["scales"] = {"valence": [5, 1]}
    rows = get_pooled_predictions(project.fit()).merge(expected_rows, on=["corpus", "id"])
    np.testing.assert_allclose(rows["truth"], rows["valence"])


@pytest.mark.slow
def test_feature_table_requires_corpus_prefix_for_colliding_ids(project, capsys):
    rows = concatenate_corpora(use_corpora(project))
    expected = project.fit("columns").results
    project.data["features"] = {"ab": make_component("FeatureTable", path="table.csv")}
    rows.query("corpus == 'north'")[["id", "a", "b"]].to_csv("table.csv", index=False)
    assert "north/u000" in project.get_error(capsys)
    rows.assign(id=rows["corpus"] + "/" + rows["id"])[["id", "a", "b"]].to_csv("table.csv", index=False)
    assert_frame_equal(project.fit().results, expected)


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"Speaker": [0, 1, "02", 3, 4]}, "speaker < '05'"),
        ({"emotion": "JOY"}, "emotion == 'joy'"),
        ({"emotion": {"not": ["joy"]}, "c": {"min": -1, "max": 1.5}}, "emotion != 'joy' and -1 <= c <= 1.5"),
    ],
)
def test_where_matches_pandas_query(project, where, query):
    data = affectnet.AffectData(project.rows, ["valence"], {"a": Columns(["a"])}, where=where)
    assert list(data.load_corpus().manifest.ids) == list(project.rows.query(query)["id"])


@pytest.mark.parametrize(
    ("settings", "expected_terms"),
    [
        ({"where": {"emotion": ["joy", "angr"]}}, ["data.where", "'angr'", "'anger'"]),
        ({"where": {"emotoin": "joy"}}, ["'emotoin'"]),
        ({"where": {"a": {"min": 100}}}, ["data.where"]),
        ({"where": {"a": {"above": 1}}}, ["data.where", "{min: 1, max: 5}"]),
        ({"relabel": {"emotoin": {"joy": "glee"}}}, ["data.relabel", "'emotoin'"]),
        ({"scales": {"valance": [1, 5]}}, ["data.scales", "'valance'"]),
        ({"audio_path": "wav/"}, ["audio_path", "wav/"]),
        ({"audio_path": "wav/{name}.wav"}, ["'name'"]),
        ({"speaker_pattern": "^x(.)"}, ["speaker_pattern", "'u000'"]),
        ({"manifest": {"all": "manifest.csv"}}, ["data.manifest", "'all'"]),
        ({"manifest": {"first": {"path": "manifest.csv"}}}, ["manifest"]),
    ],
)
def test_invalid_manifest_option_is_rejected(project, capsys, settings, expected_terms):
    project.data |= settings
    assert_contains_all(project.get_error(capsys), *expected_terms)


@pytest.mark.slow
def test_audio_path_and_speaker_pattern_replace_columns(project):
    project.add_audio()
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    expected = project.fit("columns").predictions
    project.rows["name"] = project.rows.pop("speaker") + "_" + project.rows["id"]
    for path, name in zip(project.rows.pop("audio"), project.rows["name"], strict=True):
        (project.directory / path).rename(f"wav/{name}.wav")
    project.data |= {"audio_path": "wav/{name}.wav", "speaker_pattern": r"^(\d+)_"}
    run = project.fit()
    assert_frame_equal(run.predictions, expected)
    predictor = affectnet.Predictor(run.checkpoint, trust=True)
    assert (predictor.predict("manifest.csv")["error"] == "").all()
    assert (predictor.predict(project.rows[:3], audio_path="wav/{name}.wav")["error"] == "").all()


@pytest.mark.slow
def test_named_test_sets_are_scored_separately(project, capsys):
    rows = assign_split(project.rows)
    project.rows["split"] = rows["split"].mask(rows["speaker"] == "00", "Test1").replace({"test": "Test2"})
    run = project.run("ablate", "run", "--report", "true")
    predictions = select_rows(run.predictions, features="ab+c", split="test", fold="all").merge(project.rows, on="id")
    assert (predictions["test_set"] == predictions["split_y"]).all()
    for name, test_rows in predictions.groupby("test_set"):
        expected = compute_reference_metric("ccc", test_rows["truth"], test_rows["prediction"])
        assert run.get_score("ccc", features="ab+c", test_set=name) == pytest.approx(expected)
    assert set(run.read_statistics("shapley")["test_set"]) == {"all", "Test1", "Test2"}
    assert "Test2" in capsys.readouterr().out and "Test2" in (run.directory / "report.html").read_text()


@pytest.mark.slow
def test_split_without_test_rows_allows_fit_but_not_ablate(project, capsys):
    project.rows = assign_split(project.rows).replace({"split": {"test": "Train"}})
    run = project.fit("run", "--report", "true")
    (note_index,) = run.provenance["note_codes"]["no_test_rows"]
    assert run.provenance["notes"][note_index] in capsys.readouterr().out
    assert set(run.results["split"]) == {"val"}
    assert affectnet.Run(run.directory).predictor.predict(project.rows)["valence"].notna().all()
    assert "{split: {dev: test}}" in project.get_error(capsys, command="ablate")
    assert project.run("ablate", "study", "--data.relabel", "{split: {dev: test}}").read_statistics("result").size


@pytest.mark.slow
def test_empty_split_column_is_ignored(project):
    expected = project.fit("without_column").results
    project.rows["split"] = "NA"
    assert_frame_equal(project.fit().results, expected)


@pytest.mark.slow
def test_leave_one_speaker_out_in_check_and_fit(project, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    project.rows["speaker"] = [f"speaker{index % 30}" for index in range(121)]
    project.data |= {"folds": "speaker", "targets": {"emotion": CLASSES}}
    main(project.write_arguments("check"))
    table = capsys.readouterr().out.partition("emotion:")[0]
    assert max(map(len, table.splitlines())) <= 80 and "…" not in table and table.count("speaker29 ") == 2
    rows = get_fold_predictions(project.fit()).merge(project.rows, on="id")
    assert rows.groupby("fold")["speaker"].nunique().tolist() == [1] * 30
    assert "speaker29" in capsys.readouterr().out
    project.rows["split"] = ["train", "test"] * 60 + ["train"]
    assert_contains_all(project.get_error(capsys), "data.folds", "{split: null}")


@pytest.mark.slow
def test_corpora_from_one_file_share_speakers_but_not_rows(project, capsys):
    project.rows["style"] = ["read", "free"] * 60 + ["read"]
    entries = {name: {"manifest": "manifest.csv", "where": {"style": name}} for name in ("read", "free")}
    project.data["manifest"] = entries
    rows = get_fold_predictions(project.fit()).merge(project.rows, on="id")
    assert (rows.groupby("speaker")["fold"].nunique() == 1).all()
    entries["free"]["test_only"] = True
    assert_speaker_note(project.fit("tested"), "speaker_overlap", [11, 11, 60])
    del entries["free"]["where"]
    assert_contains_all(project.get_error(capsys), "manifest.csv, row 2:", "read and free", "61")


@pytest.mark.slow
def test_best_config_preserves_numeric_labels_and_mapped_targets(project):
    project.rows["code"] = project.rows.pop("emotion").map({"anger": 1, "joy": 2, "sadness": 3})
    project.data |= {"targets": ["emotion", "valence"], "columns": {"emotion": "code"}, "scales": {"Valence": [0, 100]}}
    project.data["relabel"] = {"emotion": {1: "anger", 2: "joy", 3: "joy"}}
    assert set(project.run("ablate", "study").predictions.query("target == 'emotion'")["truth"]) == {"anger", "joy"}
    for target in ("emotion", "valence"):
        main(["fit", "--config", f"study/best/{target}.yaml", "--report", "false", "--out", target])


def test_label_that_resembles_an_absent_class_is_not_dropped(project, capsys):
    use_corpora(project)
    assert_contains_all(project.get_error(capsys, "--data.relabel", "{}"), "'anger'", "'angry'")


def test_predict_applies_the_options_of_the_matching_corpus(project):
    use_corpora(project, test_only=True, columns={"speaker": "actor", "emotion": "label", "a": "b", "b": "a"})
    run = project.fit()
    table = affectnet.Predictor(run.checkpoint).predict("east.parquet")
    np.testing.assert_allclose(table.filter(like="prob_"), get_pooled_predictions(run).filter(like="prob_"), atol=1e-5)


@pytest.mark.slow
def test_extracted_table_joins_its_source_corpora(project):
    corpora = make_corpora()
    for name, rows in corpora.items():
        rows["id"] = name + rows["id"]
    use_corpora(project, corpora)
    expected = project.fit("columns").results
    table_path = project.export() / "features/ab.parquet"
    project.data["features"] = {"ab": make_component("FeatureTable", path=str(table_path))}
    assert_frame_equal(project.fit().results, expected)


def test_export_omits_relabeled_speaker_names(project):
    project.data["relabel"] = {"speaker": {"00": "Ann Smith"}}
    affectnet.export(project.fit().checkpoint, "export")
    assert "Ann" not in (project.directory / "export/affectnet.json").read_text()
