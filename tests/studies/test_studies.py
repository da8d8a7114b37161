"""``ablate`` and ``layers`` through the command line, and the grouping, resumption and parallelism of studies."""

from functools import partial

import pandas as pd
import pytest
import torch
from custom_components import pop_training_records
from helpers import (
    RunOutput,
    assert_results_match_predictions,
    assign_split,
    make_component,
    run_train_script,
    select_rows,
)
from pandas.testing import assert_frame_equal

from affectnet.cli import main
from affectnet.features import TextEncoder

RECORD_TRAINING = ["--trainer.callbacks", "custom_components.TrainingRecorder"]


def make_column_features(names):
    return {name: make_component("Columns", names=[name]) for name in names}


@pytest.fixture
def project(project):
    project.data["features"] = make_column_features("abc")
    return project


def get_subsets(run, target="valence"):
    return set(select_rows(run.results, target=target)["features"])


def pop_group_sizes():
    """Return the number of members in each group that was trained since the last call."""
    return [member_count for _, member_count, _ in pop_training_records()]


def assert_frames_close(actual, expected):
    # Batch norm cancels the scale of a one-column input, so its gradient is rounding error, which Adam amplifies.
    assert_frame_equal(actual.reset_index(drop=True), expected.reset_index(drop=True), atol=2e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fusion", ["project", "concatenate"])
def test_subset_predictions_equal_those_of_a_separate_fit(project, fusion):
    project.config["model"] |= {"fusion": fusion, "patience": 1}
    study = project.run("ablate", "study", *RECORD_TRAINING)
    assert get_subsets(study) == {"a", "b", "c", "a+b", "a+c", "b+c", "a+b+c"}
    assert max(pop_group_sizes()) > 5
    assert_results_match_predictions(study)
    for names in ("b", "ac"):
        project.data["features"] = make_column_features(names)
        assert_frames_close(select_rows(study.predictions, features="+".join(names)), project.fit(names).predictions)


@pytest.mark.parametrize(
    ("study_config", "expected"),
    [
        ({"subsets": "singles"}, {"a", "b", "c"}),
        ({"subsets": "leave_one_out"}, {"a+b", "a+c", "b+c", "a+b+c"}),
        ({"subsets": ["c+a", ["b"], "first+c"], "groups": {"first": ["a", "b"]}}, {"a+c", "b", "a+b+c", "a+b"}),
    ],
)
def test_subsets_key_selects_the_feature_combinations(project, study_config, expected):
    project.config["study"] = study_config
    run = project.run("ablate", "study", "--trainer.max_epochs", 1)
    assert get_subsets(run) == expected
    assert not (run.directory / "statistics/shapley.csv").exists()


def test_too_many_subsets_are_rejected_before_the_manifest_is_read(project, capsys):
    features = {f"f{index}": make_component("Columns", names=["a"]) for index in range(40)}
    project.data |= {"manifest": "missing.csv", "features": features}
    error = project.get_error(capsys, command="ablate")
    for expected in ("study.subsets", str(2**40 - 1), "1023", "singles", "leave_one_out"):
        assert expected in error


@pytest.mark.parametrize(
    ("key", "value"), [("subsets", ["a+d"]), ("groups", {"g": ["d"]}), ("variants", {"v": {"a": "d"}})]
)
def test_unknown_feature_name_is_rejected(project, capsys, key, value):
    project.config["study"] = {key: value}
    error = project.get_error(capsys, command="ablate")
    assert f"study.{key}" in error
    assert "'d'" in error


@pytest.mark.slow
def test_variants_are_paired_and_unchanged_subsets_are_trained_once(project):
    project.config["study"] = {"variants": {"noisy": {"a": "c"}}, "groups": {"both": ["a", "b"]}}
    run = project.run("ablate", "study", "--trainer.max_epochs", 10, *RECORD_TRAINING)
    assert get_subsets(run) == {"a", "b", "a+b", "c", "c+b"}
    assert sum(pop_group_sizes()) == 5 * 5
    pairs = select_rows(run.read_statistics("differences"), family="variant noisy")
    assert set(zip(pairs["features"], pairs["minus_features"], strict=True)) == {("c", "a"), ("c+b", "a+b")}
    assert (pairs["high"] < -0.3).all()
    groups = select_rows(run.read_statistics("summary"), group="both", metric="ccc")
    assert groups.set_index("variant")["features"].to_dict() == {"base": "a+b", "noisy": "c+b"}
    assert get_subsets(project.fit()) == {"a+b"}


@pytest.mark.slow
def test_overlapping_variants_are_each_compared_with_the_base(project):
    project.data["features"] |= {name: make_component("Columns", names=["c"]) for name in ("a2", "b2")}
    del project.data["features"]["c"]
    variants = {"new_a": {"a": "a2"}, "new_b": {"b": "b2"}, "both": {"a": "a2", "b": "b2"}}
    project.config["study"] = {"variants": variants}
    run = project.run("ablate", "study", "--trainer.max_epochs", 1)
    pairs = select_rows(run.read_statistics("differences"), family="variant both")
    assert dict(zip(pairs["features"], pairs["minus_features"], strict=True)) == {"a2": "a", "b2": "b", "a2+b2": "a+b"}
    labels = select_rows(run.read_statistics("summary"), metric="ccc").set_index("features")["variant"]
    assert labels[["a", "a2", "a2+b", "a2+b2"]].tolist() == ["base", "new_a; both", "new_a", "both"]
    assert select_rows(run.read_statistics("result"), metric="ccc")["baseline"].item() == 0


def test_study_rejects_limit_val_batches(project, capsys):
    assert "limit_val_batches" in project.get_error(capsys, "--trainer.limit_val_batches", 2, command="ablate")


@pytest.mark.slow
def test_target_column_is_an_input_only_for_other_targets(project):
    project.data |= {"targets": ["valence", "arousal"], "features": make_column_features(["valence", "arousal", "c"])}
    run = project.run("ablate", "study")
    assert get_subsets(run, "valence") == {"arousal", "c", "arousal+c"}
    assert get_subsets(run, "arousal") == {"valence", "c", "valence+c"}


@pytest.mark.parametrize(("split_column", "expected"), [("split", "a"), ("fold", "a; c; c")])
def test_test_labels_do_not_affect_model_selection(project, split_column, expected):
    if split_column == "split":
        project.rows = assign_split(project.rows, dev=False)
        is_test = project.rows["split"] == "test"
    else:
        project.rows = project.rows.assign(fold=project.rows.index % 3)
        is_test = project.rows["fold"] == 0
    project.rows.loc[is_test, "valence"] = 50 + 100 * project.rows["c"]
    project.config["study"] = {"subsets": "singles"}
    project.config["trainer"]["max_epochs"] = 10
    result = select_rows(project.run("ablate", "study").read_statistics("result"), metric="ccc")
    assert result["features"].item() == expected


def test_layers_encodes_once_and_its_best_config_reproduces_the_best_layer(project, tiny, monkeypatch, capsys):
    project.rows = assign_split(project.rows)
    project.rows["valence"] = project.rows["text"].str.count("good") + project.rows["c"] / 10
    project.data["features"]["words"] = make_component("TextEncoder", model=tiny("bert"), layer=1)
    encoded_texts, original_extract = [], TextEncoder.extract

    def record_and_extract(encoder, texts):
        encoded_texts.extend(texts)
        return original_extract(encoder, texts)

    monkeypatch.setattr(TextEncoder, "extract", record_and_extract)
    study = project.run("layers", "study")
    assert sorted(encoded_texts) == sorted(set(project.rows["text"]))
    assert_results_match_predictions(study)

    val_scores = select_rows(study.results, split="val", fold="all", metric="ccc").set_index("layer")["value"]
    assert list(val_scores.index) == ["0", "1", "2"]
    assert val_scores.is_unique
    best_layer = val_scores.idxmax()
    result = select_rows(study.read_statistics("result"), metric="ccc")
    assert result["layer"].item() == best_layer
    assert result["value"].item() == pytest.approx(study.get_score("ccc", layer=best_layer))
    assert f"Selected on validation: words, layer {best_layer}" in capsys.readouterr().out
    main(["fit", "--config", "study/best/valence.yaml", "--out", "best"])
    assert_frames_close(RunOutput("best").predictions, select_rows(study.predictions, layer=best_layer))


def test_layers_requires_an_encoder(project, capsys):
    error = project.get_error(capsys, command="layers")
    assert "data.features" in error
    assert "SpeechEncoder" in error


@pytest.mark.slow
def test_best_config_of_each_target_reproduces_its_best_subset(project):
    project.data["targets"] = ["valence", "emotion"]
    study = project.run("ablate", "study")
    assert_results_match_predictions(study)
    for target, metric in [("valence", "ccc"), ("emotion", "wf1")]:
        fold_scores = select_rows(study.results, target=target, metric=metric, split="val").query("fold != 'all'")
        best_subset = fold_scores.groupby("features")["value"].mean().idxmax()
        main(["fit", "--config", f"study/best/{target}.yaml", "--out", target])
        assert_frames_close(RunOutput(target).results, select_rows(study.results, target=target, features=best_subset))


@pytest.mark.slow
def test_results_do_not_depend_on_the_group_size(project, monkeypatch):
    project.data["seeds"] = 2
    project.config["trainer"]["accelerator"] = "cpu"
    project.config["model"]["patience"] = 1
    project.config["study"] = {"subsets": "singles"}
    single_group = project.run("ablate", "single_group", *RECORD_TRAINING)
    assert pop_group_sizes() == [30]
    monkeypatch.setattr("affectnet.training.backends.planning.CPU_GROUP_WEIGHTS", 150)
    small_groups = project.run("ablate", "small_groups", *RECORD_TRAINING)
    assert max(pop_group_sizes()) < 5
    assert_frames_close(small_groups.predictions, single_group.predictions)
    assert_frames_close(*(pd.read_csv(run.directory / "curves.csv") for run in (small_groups, single_group)))


@pytest.mark.slow
def test_killed_study_resumes_with_the_unfinished_groups(project, capsys):
    uninterrupted = project.run("ablate", "uninterrupted", *RECORD_TRAINING)
    all_records = pop_training_records()
    kill_callback = '{"class_path": "custom_components.KillProcess", "init_args": {"epoch": 2, "fit": 3}}'
    killed = run_train_script(*project.write_arguments("ablate", "--trainer.callbacks", kill_callback), check=False)
    assert killed.returncode == -9
    (run_path,) = (project.directory / "runs").iterdir()
    error = project.get_error(capsys, "--out", run_path, "--seed_everything", 1, command="ablate")
    assert str(run_path) in error and "--overwrite" in error

    main(project.write_arguments("ablate", *RECORD_TRAINING))
    assert pop_training_records() == all_records[2:]
    assert_frame_equal(RunOutput(run_path).predictions, uninterrupted.predictions, check_exact=True)
    assert not list(run_path.glob(".*"))
    error = project.get_error(capsys, "--out", run_path, command="ablate")
    assert str(run_path) in error and "--overwrite" in error


@pytest.mark.slow
@pytest.mark.parametrize("data_changes", [False, True])
def test_group_resumes_from_its_checkpoint_unless_the_data_changed(project, monkeypatch, data_changes):
    monkeypatch.setattr("affectnet.training.backends.stacked.FIRST_CHECKPOINT_SECONDS", 0)
    failing_callback = '{"class_path": "custom_components.TrainingRecorder", "init_args": {"fail_at_epoch": 3}}'
    with pytest.raises(OSError, match="power"):
        project.run("ablate", "interrupted", "--trainer.callbacks", failing_callback)
    pop_training_records()
    if data_changes:
        project.rows["a"] += project.rows["c"]
    resumed = project.run("ablate", "interrupted", *RECORD_TRAINING)
    _, _, first_epoch = pop_training_records()[0]
    assert (first_epoch == 0) == data_changes
    uninterrupted = project.run("ablate", "uninterrupted")
    assert_frame_equal(resumed.predictions, uninterrupted.predictions, check_exact=True)
    assert (resumed.directory / "curves.csv").read_text() == (uninterrupted.directory / "curves.csv").read_text()


@pytest.mark.slow
def test_two_devices_share_the_groups_and_match_one_device(project):
    project.config["model"]["patience"] = None
    project.config["trainer"] |= {"max_epochs": 10, "accelerator": "cpu"}
    run_train_script(*project.write_arguments("ablate", "--out", "parallel", "--trainer.devices", 2, *RECORD_TRAINING))
    records = pop_training_records()
    assert {rank for rank, _, _ in records} == {0, 1}
    assert sum(member_count for _, member_count, _ in records) == 7 * 5
    assert_frames_close(RunOutput("parallel").results, project.run("ablate", "serial").results)


@pytest.mark.slow
def test_expensive_cpu_study_starts_worker_processes(project, monkeypatch, request):
    project.config["trainer"]["accelerator"] = "cpu"
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with monkeypatch.context() as patch:
        patch.setattr("affectnet.studies.commands.MIN_COST_PER_PROCESS", 1)
        parallel = project.run("ablate", "parallel", "--trainer.callbacks", "custom_components.WaitForOtherRank")
    assert {rank for rank, _, _ in pop_training_records()} == {0, 1}
    assert torch.get_num_threads() == 2
    assert_frames_close(parallel.results, project.run("ablate", "serial").results)
