"""EndToEndModel in ablate, transfer, sweep, layers and explain."""

from functools import partial

import numpy as np
import pytest
import torch
from custom_components import pop_training_records
from end_to_end_project import RECORD_MEMBERS, add_speech_encoder, configure_end_to_end, get_test_predictions
from helpers import (
    ACCELERATOR,
    RunOutput,
    assert_results_match_predictions,
    assign_split,
    make_component,
    run_train_script,
    select_rows,
)
from pandas.testing import assert_frame_equal

from affectnet import EndToEndModel, Run
from affectnet.cli import main


@pytest.fixture
def project(project, tiny):
    return configure_end_to_end(project, tiny)


def fit_best(study, target="valence"):
    main(["fit", "--config", f"{study.directory}/best/{target}.yaml", "--out", "best", "--report", "false"])
    return RunOutput("best")


@pytest.mark.slow
def test_ablate_states_duration_and_its_best_config_reproduces_the_model(project, tiny, capsys):
    project.rows = assign_split(project.rows)
    add_speech_encoder(project, tiny, trainable_layers=1)
    project.data["targets"] = ["valence", "emotion"]
    project.model |= {"fusion": "cross_attention", "target_weights": {"emotion": 0.5}, "epochs": 4}
    project.report = "true"
    study = project.run("ablate", "study", "--study.subsets", "[c, words, c+words]")
    assert "The study's end-to-end training will take" in capsys.readouterr().err
    assert_results_match_predictions(study)
    assert study.provenance["trainable_layers"] == {"words": 1}
    assert Run("study").table("curves")["epoch"].max() == 4

    best = fit_best(study)
    features = best.results["features"].iloc[0]
    assert "words" in features
    expected = get_test_predictions(study, target="valence", features=features)
    np.testing.assert_allclose(get_test_predictions(best, target="valence"), expected, atol=1e-4)


@pytest.mark.slow
def test_sweep_varies_model_keys_and_trainable_layers(project):
    project.rows = assign_split(project.rows)
    project.config["model"] = {"tuning_epochs": 1}
    project.words["init_args"]["trainable_layers"] = 0
    project.config["study"]["vary"] = {
        "data.features.words.trainable_layers": [0, 1],
        "model.pooling": ["mean", "attentive"],
    }
    study = project.run("sweep", "study")
    assert study.provenance["trainable_layers"] == {"words": 1}
    assert select_rows(study.results, split="test", fold="all", metric="ccc")["value"].nunique() == 4

    setting = study.read_statistics("summary").query("rank == 1")["setting"].iloc[0]
    best = Run("study").fit_best()
    np.testing.assert_allclose(get_test_predictions(best), get_test_predictions(study, setting=setting), atol=1e-4)


def test_sweep_validates_every_setting_before_training(project, capsys):
    vary = "--study.vary={model.fusion: [project, cross_attention]}"
    assert "invalid setting model.fusion=cross_attention" in project.get_error(capsys, vary, command="sweep")


@pytest.mark.slow
def test_transfer_trains_each_training_set_like_fit(project):
    project.rows["site"] = np.where(project.rows["speaker"].astype(int) < 5, "north", "south")
    del project.data["features"]["c"]
    study = project.run("transfer", "study", "--study.across", "site")
    assert set(study.results["trained_on"]) == {"north", "south"}
    north = project.fit("north", "--data.where", "{site: north}")
    expected = get_test_predictions(north)
    predictions = get_test_predictions(study, trained_on="north")[expected.index]
    np.testing.assert_allclose(predictions, expected, atol=1e-3)


@pytest.mark.slow
def test_interrupted_study_resumes_within_a_model(project, monkeypatch):
    project.config["study"]["vary"] = {"model.dropout": [0.1, 0.2]}
    expected = project.run("sweep", "expected")
    start_epoch, epoch_count = EndToEndModel.on_train_epoch_start, 0

    def fail_in_last_epoch(model):
        nonlocal epoch_count
        epoch_count += 1
        if epoch_count == 8:  # Two settings, two folds and two epochs.
            raise MemoryError
        start_epoch(model)

    options = ["--trainer.callbacks+=custom_components.CheckpointEveryEpoch"]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(EndToEndModel, "on_train_epoch_start", fail_in_last_epoch)
        project.run("sweep", "study", *options)
    study = project.run("sweep", "study", *RECORD_MEMBERS)
    assert pop_training_records() == [(0, 2, 1)]
    assert_frame_equal(study.predictions, expected.predictions, check_exact=True)
    assert_frame_equal(Run("study").table("curves"), Run("expected").table("curves"))


@pytest.mark.slow
@pytest.mark.skipif(ACCELERATOR != "cpu", reason="needs two devices")
def test_study_on_two_ranks_matches_one_process(project):
    options = ["--out", "parallel", "--report", "false", "--trainer.devices", 2]
    options += ["--trainer.callbacks", "custom_components.WaitForOtherMember"]
    assert "on 2 devices" in run_train_script(*project.write_arguments("ablate", *options)).stderr
    assert {rank for rank, _, _ in pop_training_records()} == {0, 1}
    assert_frame_equal(RunOutput("parallel").results, project.run("ablate", "serial").results, atol=1e-4)


@pytest.mark.slow
def test_worker_process_trains_models_on_pooled_features(project, monkeypatch, request):
    project.data["features"]["words"] = make_component("Columns", names=["a"])
    project.config["trainer"]["accelerator"] = "cpu"
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with monkeypatch.context() as patch:
        patch.setattr("affectnet.studies.commands.MIN_COST_PER_PROCESS", 1)
        parallel = project.run("ablate", "parallel", "--trainer.callbacks", "custom_components.WaitForOtherMember")
    assert {rank for rank, _, _ in pop_training_records()} == {0, 1}
    assert_frame_equal(parallel.results, project.run("ablate", "serial").results, atol=1e-4)


def test_layers_rejects_fine_tuning_and_end_to_end_model(project, capsys):
    assert "Remove trainable_layers" in project.get_error(capsys, command="layers")
    project.words["init_args"]["trainable_layers"] = 0
    assert "--model LinearProbe" in project.get_error(capsys, command="layers")


@pytest.mark.slow
def test_explain_uses_named_columns_of_end_to_end_config(project):
    project.model["fusion"] = "cross_attention"
    main(project.write_arguments("explain", "--out", "run"))
    assert set(Run("run").results["features"]) == {"c"}
