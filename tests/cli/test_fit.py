"""The ``fit``, ``validate`` and ``test`` commands."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from custom_components import pop_extracted_lengths
from helpers import (
    ROOT,
    RunOutput,
    assert_results_match_predictions,
    assign_split,
    make_component,
    make_rows,
    run_train_script,
    select_rows,
)
from pandas.testing import assert_frame_equal

from affectnet.cli import main
from affectnet.models.affect_model import AffectModel

SPLIT_SCHEMES = {
    "train-dev-test": assign_split,
    "train-test": lambda rows: assign_split(rows, dev=False),
    "fold-column": lambda rows: rows.assign(fold=rows.index % 3),
    "speaker-folds": lambda rows: rows,
}


def read_logged_metrics(run):
    return pd.read_csv(run.directory / "logs/version_0/metrics.csv")


def read_top_level_files(directory):
    return {path: path.read_bytes() for path in directory.glob("*.*")}


@pytest.mark.parametrize(
    "scheme", ["train-dev-test", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SPLIT_SCHEMES)[1:])]
)
def test_fit_learns_and_writes_consistent_tables(project, scheme):
    project.rows = SPLIT_SCHEMES[scheme](make_rows(242))
    project.data |= {"targets": ["valence", "emotion"], "seeds": 2}
    run = project.fit("run", "--trainer.max_epochs", 15)
    assert list(run.results) == ["features", "layer", "target", "fold", "split", "metric", "value"]
    assert list(run.predictions)[:8] == ["id", "features", "layer", "target", "fold", "split", "truth", "prediction"]
    assert_results_match_predictions(run)
    assert run.get_score("ccc") > 0.8
    assert run.get_score("uar") > 0.7

    ratings = select_rows(run.predictions, target="valence", split="test").astype({"truth": float, "prediction": float})
    pooled_ratings = select_rows(ratings, fold="all").set_index("id")
    test_rows = project.rows[project.rows["split"] == "test"] if "split" in project.rows else project.rows
    assert pooled_ratings["truth"].to_dict() == test_rows.set_index("id")["valence"].to_dict()
    mean_over_folds = ratings[ratings["fold"] != "all"].groupby("id")["prediction"].mean()
    np.testing.assert_allclose(pooled_ratings["prediction"], mean_over_folds, rtol=1e-6)

    labels = select_rows(run.predictions, target="emotion")
    probabilities = labels.filter(like="prob_")
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    assert ("prob_" + labels["prediction"] == probabilities.idxmax(axis=1)).all()


@pytest.mark.parametrize("scheme", ["train-dev-test", "train-test", "fold-column"])
def test_predictions_do_not_depend_on_test_labels(project, scheme):
    project.rows = SPLIT_SCHEMES[scheme](project.rows)
    project.data["targets"] = ["valence", "emotion"]
    project.config["model"]["class_weights"] = True
    before = project.fit("before").predictions
    is_test_row = project.rows["fold"] == 1 if scheme == "fold-column" else project.rows["split"] == "test"
    project.rows.loc[is_test_row, ["valence", "emotion"]] = [-1000.5, "anger"]
    after = project.fit("after").predictions
    if scheme == "fold-column":
        before, after = select_rows(before, fold="1"), select_rows(after, fold="1")
    assert not before["truth"].equals(after["truth"])
    assert_frame_equal(before.drop(columns="truth"), after.drop(columns="truth"), check_exact=True)


def test_scaling_ignores_features_of_test_rows(project):
    project.rows = assign_split(project.rows)
    before = project.fit("before").predictions
    project.rows.loc[0, "a"] = 1e6
    after = project.fit("after").predictions
    assert before["id"][before["prediction"] != after["prediction"]].unique().tolist() == ["u000"]


def test_missing_rating_excludes_row_only_from_that_target(project):
    single_target = project.fit("single").predictions
    project.rows.loc[::2, "arousal"] = np.nan
    project.data["targets"] = ["arousal", "valence"]
    two_targets = project.fit("two").predictions
    assert_frame_equal(select_rows(two_targets, target="valence"), single_target, check_exact=True)
    arousal_ids = select_rows(two_targets, target="arousal", split="test", fold="all")["id"]
    assert arousal_ids.tolist() == project.rows["id"][1::2].tolist()


def test_target_column_is_excluded_from_its_model_inputs(project):
    project.data |= {
        "targets": ["valence", "arousal"],
        "features": {"other": make_component("Columns", names=["valence", "arousal"])},
    }
    run = project.fit("run", "--trainer.max_epochs", 10)
    assert max(run.get_score("ccc", target=target) for target in ("valence", "arousal")) < 0.3


def test_evaluation_uses_best_validation_epoch(project):
    project.rows = assign_split(project.rows)
    project.config["model"] |= {"learning_rate": 0.1, "patience": None}
    run = project.fit("run", "--trainer.max_epochs", 20)
    curve = read_logged_metrics(run)["val/valence/ccc"].dropna().to_numpy()
    (best_epoch,) = run.provenance["best_epochs"]["valence"]
    assert best_epoch == curve.argmax() + 1 < len(curve) == 20
    assert run.get_score("ccc", split="val") == pytest.approx(curve.max(), abs=1e-6)
    assert_frame_equal(project.fit("stopped", "--trainer.max_epochs", best_epoch).predictions, run.predictions)


@pytest.mark.slow
def test_killed_fit_resumes_to_uninterrupted_result(project):
    project.config["trainer"]["max_epochs"] = 12
    expected = project.fit("uninterrupted")
    callback = '{"class_path": "custom_components.KillProcess", "init_args": {"epoch": 7}}'
    arguments = project.write_arguments("fit", "--out", "killed", "--trainer.callbacks", callback)
    assert run_train_script(*arguments, check=False).returncode == -9
    assert not (project.directory / "killed/results.csv").exists()
    main(project.write_arguments("fit", "--ckpt_path", "killed/model.ckpt"))
    assert_frame_equal(RunOutput("killed").predictions, expected.predictions, check_exact=True)


def test_finished_fit_can_be_extended_and_repeated(project):
    expected = project.fit("long", "--trainer.max_epochs", 8)
    short_run = project.fit("short", "--trainer.max_epochs", 3)
    for _ in range(2):
        extended_run = project.fit("short", "--trainer.max_epochs", 8, "--ckpt_path", short_run.checkpoint)
        assert_frame_equal(extended_run.predictions, expected.predictions, check_exact=True)
    assert not short_run.predictions.equals(expected.predictions)


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_checkpoint_evaluation_matches_fit(project, command, split):
    project.data["targets"] = ["valence", "emotion"]
    run = project.fit("run", "--seed_everything", 5)
    main([command, "--config", "run/config.yaml", "--ckpt_path", "run/model.ckpt", "--out", "run"])
    (directory,) = run.directory.glob(f"{command}-*")
    assert_frame_equal(RunOutput(directory).predictions, select_rows(run.predictions, split=split), check_exact=True)
    assert_frame_equal(RunOutput("run").results, run.results)


def test_checkpoint_evaluates_corpus_with_missing_class(project):
    project.data["targets"] = ["emotion"]
    checkpoint = project.fit("run", "--trainer.max_epochs", 15).checkpoint
    project.rows = make_rows(60, seed=1).query("emotion != 'anger'").assign(split="test")
    run = project.run("test", "other", "--ckpt_path", checkpoint)
    assert select_rows(run.predictions, fold="all")["id"].tolist() == project.rows["id"].tolist()
    assert run.get_score("accuracy") > 0.8


def test_checkpoint_rejects_different_folds_and_features(project, capsys):
    checkpoint = project.fit().checkpoint
    error = project.get_error(capsys, "--ckpt_path", checkpoint, "--data.folds", 4, command="test")
    assert "checkpoint" in error
    assert "folds" in error
    project.data["features"]["ab"] = make_component("Columns", names=["b", "a"])
    error = project.get_error(capsys, "--ckpt_path", checkpoint)
    assert "checkpoint" in error
    assert "ab: Columns" in error
    assert (project.directory / "run/results.csv").exists()


def test_checkpoint_contains_scaling_and_imputation(project):
    project.rows = assign_split(project.rows)
    project.rows.loc[::4, "a"] = np.nan
    run = project.fit()
    model = AffectModel.load_from_checkpoint(run.checkpoint, "cpu", weights_only=True).eval()
    features = torch.tensor(project.rows.query("split == 'test'")[["a", "b", "c"]].to_numpy(), dtype=torch.float32)
    expected = select_rows(run.predictions, split="test", fold="all")["prediction"]
    np.testing.assert_allclose(model.networks[0](features[None]).detach().flatten(), expected, rtol=1e-6)


def test_saved_config_reproduces_run_from_another_directory(project, monkeypatch, tmp_path_factory):
    run = project.fit("run", "--data.features.ab.init_args.names", "[a]")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    arguments = ["fit", "--config", str(run.directory / "config.yaml"), "--report", "false"]
    main([*arguments, "--out", "repeated"])
    main([*arguments, "--out", "reseeded", "--seed_everything", "1"])
    assert_frame_equal(RunOutput("repeated").predictions, run.predictions, check_exact=True)
    assert not RunOutput("reseeded").predictions.equals(run.predictions)


def test_existing_run_is_replaced_only_with_overwrite(project, capsys):
    first_run = project.fit()
    (first_run.directory / "notes.txt").write_text("user notes")
    assert "--overwrite" in project.get_error(capsys, "--out", "run")
    project.get_error(capsys, "--out", "run", "--overwrite", "--data.targets", "[absent]")
    assert_frame_equal(RunOutput("run").results, first_run.results)
    assert not project.fit("run", "--overwrite", "--seed_everything", 1).results.equals(first_run.results)
    assert (first_run.directory / "notes.txt").read_text() == "user notes"


def test_fit_without_out_creates_new_directory_and_prints_scores(project, capsys):
    for _ in range(2):
        main(project.write_arguments("fit"))
    first_directory, _ = (project.directory / "runs").iterdir()
    assert f"{RunOutput(first_directory).get_score('ccc'):.3f}" in capsys.readouterr().out
    assert not list(project.directory.rglob("wandb"))


@pytest.mark.slow
def test_on_the_fly_matches_precomputed_and_augments_only_training_rows(project):
    project.add_audio()
    project.rows = assign_split(project.rows)
    project.data |= {"targets": ["arousal"], "features": {"loud": make_component("custom_components.Loudness")}}
    expected = project.fit("precomputed").predictions
    original_lengths = set(pop_extracted_lengths())
    assert_frame_equal(project.fit("on-the-fly", "--data.on_the_fly", "true").predictions, expected)
    extraction_count = len(pop_extracted_lengths())

    project.data |= {
        "on_the_fly": True,
        "augment": {"speed": [4, 4], "gain": [-3, 3], "noise": [20, 30], "probability": 1},
    }
    assert not project.fit("augmented").predictions.equals(expected)
    lengths = pop_extracted_lengths()
    assert len(lengths) == extraction_count
    epoch_count, step_count, batch_size = 4, 3, 16
    assert sum(length not in original_lengths for length in lengths) == epoch_count * step_count * batch_size


@pytest.mark.slow
def test_mixed_precision_matches_full_precision_score(project):
    full_run, mixed_run = (
        project.fit(precision, "--trainer.precision", precision, "--trainer.max_epochs", 15)
        for precision in ("32", "bf16-mixed")
    )
    assert not full_run.predictions.equals(mixed_run.predictions)
    assert mixed_run.get_score("ccc") == pytest.approx(full_run.get_score("ccc"), abs=0.03)


def test_informative_feature_gets_larger_modality_weight(project):
    weights = pd.read_csv(project.fit("run", "--trainer.max_epochs", 15).directory / "weights.csv")
    weights_by_feature = weights.pivot(index="fold", columns="feature", values="weight")
    np.testing.assert_allclose(weights_by_feature.sum(axis=1), 1, rtol=1e-6)
    assert (weights_by_feature["ab"] > weights_by_feature["c"]).all()


@pytest.mark.parametrize(("width", "hidden"), [(4, [128, 128, 128]), (600, [300, 256, 128]), (1100, [512, 256, 128])])
def test_finnaffect_protocol_uses_published_widths_and_scales_only_egemaps(project, width, hidden):
    values = np.random.default_rng(0).normal(5, 2, (121, width - 1))
    pd.DataFrame(values, project.rows["id"]).add_prefix("x").to_parquet("table.parquet")
    project.data["features"] = {
        "text": make_component("FeatureTable", path="table.parquet"),
        "egemaps": make_component("Columns", names=["a"]),
    }
    run = project.fit("run", "--config", ROOT / "configs/protocols/finnaffect.yaml", "--trainer.max_epochs", 1)
    network = AffectModel.load_from_checkpoint(run.checkpoint, "cpu").networks[0]
    assert [tuple(block.linear.weight.shape) for block in network.hidden_blocks] == [
        (5, output_width, input_width) for input_width, output_width in zip([width, *hidden], hidden, strict=False)
    ]
    scaled = network.scaler(torch.full((5, 1, width), 7.0))
    torch.testing.assert_close(scaled[..., :-1], torch.full((5, 1, width - 1), 7.0))
    assert (scaled[..., -1] != 7).all()


def test_meld_protocol_overrides_earlier_config(project):
    project.data["targets"] = ["emotion"]
    run = project.fit("run", "--config", ROOT / "configs/protocols/meld.yaml", "--trainer.max_epochs", 2)
    model_config = yaml.safe_load((run.directory / "config.yaml").read_text())["model"]
    assert (len(model_config["hidden"]), model_config["learning_rate"], model_config["patience"]) == (3, 3e-5, None)


def test_evaluation_counts_speakers_and_ids_seen_in_training(project, capsys):
    project.rows = assign_split(project.rows)
    checkpoint = project.fit().checkpoint
    provenance = project.run("test", "same", "--ckpt_path", checkpoint).provenance
    (note_index,) = provenance["note_codes"]["speaker_independent"]
    assert "3 test speakers" in provenance["notes"][note_index]

    project.rows["split"] = "test"
    assert project.get_error(capsys, "--ckpt_path", checkpoint, command="test").startswith("88 ")
    provenance = project.run("test", "all", "--ckpt_path", checkpoint, "--data.allow_shared_audio=true").provenance
    (note_index,) = provenance["note_codes"]["repeated_ids"]
    assert "88" in provenance["notes"][note_index]
    assert "8 of 11" in provenance["notes"][-1]
    assert "88" in provenance["notes"][-1]


def test_rejected_resume_leaves_run_unchanged(project, capsys):
    run = project.fit()
    files_before = read_top_level_files(run.directory)
    resume = ["--ckpt_path", run.checkpoint]
    error = project.get_error(capsys, *resume, "--trainer.max_epochs", 2)
    assert "trainer.max_epochs" in error
    assert "4" in error
    assert "limit_train_batches" in project.get_error(capsys, *resume, "--trainer.limit_train_batches", 0.01)
    assert "batch size" in project.get_error(capsys, *resume, "--data.batch_size", 8)
    project.rows["valence"] *= -1
    assert "validation data" in project.get_error(capsys, *resume)
    assert read_top_level_files(run.directory) == files_before


def test_resumed_run_stores_settings_from_checkpoint(project):
    checkpoint = project.fit().checkpoint
    overridden = ["--seed_everything", 7, "--data.seeds", 3, "--data.targets", "[arousal]", "--model.dropout", 0.1]
    resumed_run = project.fit("run", "--ckpt_path", checkpoint, "--trainer.max_epochs", 6, *overridden)
    main(["fit", "--config", "run/config.yaml", "--out", "repeated", "--report", "false"])
    assert_frame_equal(RunOutput("repeated").predictions, resumed_run.predictions, check_exact=True)


def test_early_stopping_ends_fit_without_epoch_limit(project):
    project.config["trainer"] |= {"gradient_clip_val": 1, "gradient_clip_algorithm": "value", "precision": "bf16-mixed"}
    run = project.fit("run", "--trainer.max_epochs", -1, "--model.patience", 3)
    epoch_count = read_logged_metrics(run)["epoch"].max() + 1
    assert epoch_count == max(run.provenance["best_epochs"]["valence"]) + 3


def test_fast_dev_run_is_marked_as_partial(project):
    run = project.fit("run", "--trainer.fast_dev_run", "true", "--data.targets", "[emotion]")
    assert "partial_evaluation" in run.provenance["note_codes"]
    assert not (run.directory / "statistics").exists()
