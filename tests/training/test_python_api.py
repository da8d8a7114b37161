"""The package's public functions, and their equivalence with the command line."""

import gc
import logging
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from custom_components import Loudness, TrainingRecorder, pop_training_records
from helpers import assign_split, make_component, make_rows, run_train_script, select_rows
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from pandas.testing import assert_frame_equal

import affectnet
from affectnet import AffectData, AffectModel, InputError
from affectnet.cli import main
from affectnet.features import Columns, SpeechEncoder, TextEncoder

# These options and features, and the two factories below, equal the config of the project fixture.
RUN_OPTIONS = {"trainer": {"max_epochs": 4, "accelerator": "cpu"}, "report": False}
COLUMN_FEATURES = {"ab": Columns(["a", "b"]), "c": Columns(["c"])}

TWO_PROCESS_SCRIPT = """
import os, pathlib, affectnet
from affectnet.features import Columns

data = affectnet.AffectData("manifest.csv", "valence", {"a": Columns("a"), "b": Columns("b")}, seeds=1)
options = {"trainer": {"devices": 2, "accelerator": "cpu", "max_epochs": 2}, "report": False}
runs = [affectnet.ablate(data, **options), affectnet.fit(data, **options)]
pathlib.Path(f"runs{os.environ['LOCAL_RANK']}.txt").write_text(repr(runs))
"""


def make_model(**settings):
    return AffectModel(projection_width=16, hidden=[8], learning_rate=0.01, **settings)


def make_data(manifest, targets=("valence",), features=COLUMN_FEATURES, **settings):
    return AffectData(manifest, targets, features, batch_size=16, seeds=1, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "ablate", "layers", "explain"])
def test_function_command_and_saved_config_give_identical_runs(project, tiny, command):
    project.config["trainer"]["accelerator"] = "cpu"
    project.data["targets"] = ["valence", "emotion"]
    model_directory = shutil.copytree(tiny("bert"), "bert")
    project.data["features"]["words"] = make_component("TextEncoder", model=str(model_directory), layer=1)
    main(project.write_arguments(command, "--out", "command", "--report", "false"))
    command_run = affectnet.Run("command")

    features = COLUMN_FEATURES | {"words": TextEncoder(Path("bert"), layer=1)}
    data = make_data("manifest.csv", ["valence", "emotion"], features)
    python_run = getattr(affectnet, command)(data, make_model(), out="python", **RUN_OPTIONS)
    assert python_run.config == command_run.config
    assert features["words"].layer == 1

    config_path = next(python_run.path.rglob("config.yaml"))
    main([command, "--config", str(config_path), "--out", "repeated", "--report", "false"])
    for run in (command_run, affectnet.Run("repeated")):
        assert_frame_equal(python_run.results, run.results, check_exact=True)
        assert_frame_equal(python_run.predictions, run.predictions, check_exact=True)
        assert_frame_equal(python_run.statistics["summary"], run.statistics["summary"], check_exact=True)


@pytest.mark.slow
def test_dataframe_manifest_matches_file_and_is_stored_with_run(project, monkeypatch):
    project.add_audio()
    project.data["features"] = {"loud": make_component("custom_components.Loudness")}
    expected = project.fit("file", "--trainer.accelerator", "cpu").predictions
    manifest = project.rows.assign(
        audio=project.rows["audio"].map(Path),
        speaker=project.rows["speaker"].astype("category"),
        mixed=[1, "x", None] * 40 + [2.5],
    ).set_index("id")
    run = affectnet.fit(make_data(manifest, features={"loud": Loudness()}), make_model(), out="frame", **RUN_OPTIONS)
    assert_frame_equal(run.predictions, expected)
    reversed_predictions = run.predictor.predict(manifest[::-1])
    assert list(reversed_predictions["id"]) == list(manifest.index[::-1])
    assert_frame_equal(reversed_predictions[::-1].reset_index(drop=True), run.predictor.predict("manifest.csv"))

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    options = ["--config", str(run.path / "config.yaml"), "--trust", "--report", "false"]
    main(["fit", *options, "--out", "repeated"])
    main(["test", *options, "--ckpt_path", str(run.path / "model.ckpt"), "--out", "tested"])
    assert_frame_equal(affectnet.Run("repeated").predictions, run.predictions)
    assert_frame_equal(affectnet.Run("tested").predictions, select_rows(run.predictions, split="test"))


def test_dataframe_error_names_row_position():
    rows = make_rows().astype({"valence": object}).set_axis(range(500, 621))
    rows.loc[507, "valence"] = "high"
    with pytest.raises(InputError, match=r"DataFrame, row 7: (?=.*'high')(?=.*'valence')"):
        affectnet.fit(make_data(rows))


@pytest.mark.parametrize("command", ["fit", pytest.param("ablate", marks=pytest.mark.slow)])
@pytest.mark.parametrize("resumes_in_python", [True, False])
def test_function_and_command_resume_each_other(project, monkeypatch, command, resumes_in_python):
    monkeypatch.setattr("affectnet.training.backends.stacked.FIRST_CHECKPOINT_SECONDS", 0)
    project.config["trainer"]["accelerator"] = "cpu"
    expected = project.run(command, "uninterrupted").predictions

    def run_function(fail_at_epoch):
        trainer = RUN_OPTIONS["trainer"] | {"callbacks": [TrainingRecorder(fail_at_epoch)]}
        getattr(affectnet, command)(make_data("manifest.csv"), make_model(), out="run", trainer=trainer, report=False)

    def run_command(fail_at_epoch):
        callback_option = "--trainer.callbacks=custom_components.TrainingRecorder"
        project.run(command, "run", callback_option, f"--trainer.callbacks.fail_at_epoch={fail_at_epoch}")

    start_run, resume_run = (run_command, run_function) if resumes_in_python else (run_function, run_command)
    with pytest.raises(OSError, match="power"):
        start_run(fail_at_epoch=2)
    pop_training_records()
    resume_run(fail_at_epoch=-1)
    _, _, first_epoch = pop_training_records()[0]
    assert first_epoch > 0
    assert_frame_equal(affectnet.Run("run").predictions, expected)


def get_process_state():
    loggers = map(logging.getLogger, ("affectnet", "lightning.pytorch"))
    return {
        "loggers": [(logger.level, list(logger.handlers)) for logger in loggers],
        "warning_filters": list(warnings.filters),
        "sigterm_handler": signal.getsignal(signal.SIGTERM),
        "seed": os.environ["PL_GLOBAL_SEED"],
        "thread_count": torch.get_num_threads(),
        "has_frozen_objects": gc.get_freeze_count() > 0,
    }


@pytest.mark.slow
def test_data_and_model_are_reusable_and_process_state_is_restored():
    gc.unfreeze()  # The objects that conftest.py freezes would hide any that a run leaves frozen.
    data, model = make_data(make_rows()), make_model()
    first_run = affectnet.fit(data, model, **RUN_OPTIONS)
    expected_state = get_process_state()
    affectnet.ablate(data, model, **RUN_OPTIONS)
    reseeded_run = affectnet.fit(data, model, seed=1, **RUN_OPTIONS)
    assert get_process_state() == expected_state
    assert_frame_equal(affectnet.fit(data, model, **RUN_OPTIONS).results, first_run.results)
    assert not reseeded_run.results.equals(first_run.results)

    seed_everything(1)
    assert_frame_equal(affectnet.fit(data, model, **RUN_OPTIONS).results, reseeded_run.results)
    data.folds = 3
    assert set(affectnet.fit(data, model, **RUN_OPTIONS).results["fold"]) == {"1", "2", "3", "all"}


@pytest.mark.slow
def test_study_run_predicts_with_best_subset_and_renders_report():
    rows = assign_split(make_rows())
    study_run = affectnet.ablate(make_data(rows), make_model(), trainer={"max_epochs": 8}, out="study")
    best_subset = study_run.statistics["summary"].query("rank == 1")["features"].iloc[0]
    expected = select_rows(study_run.predictions, features=best_subset, split="test", fold="all")
    for run in (study_run, affectnet.Run("study")):
        predictions = run.predictor.predict(rows.drop(columns="valence")).set_index("id")["valence"]
        np.testing.assert_allclose(predictions[expected["id"]], expected["prediction"], atol=0.05)
    assert len(list(Path("study/best").glob("*/model.ckpt"))) == 1
    assert "Contributions to test CCC" in study_run._repr_html_()
    assert "<script" not in study_run._repr_html_()
    assert f"{study_run.statistics['result']['value'][0]:.3f}" in repr(study_run)
    assert set(study_run.table("curves")["features"]) == {"ab", "c", "ab+c"}


@pytest.mark.slow
def test_explain_returns_linear_and_tree_results():
    run = affectnet.explain(make_data(make_rows()), report=False)
    assert set(run.results["method"]) == set(run.statistics["summary"]["method"]) == {"linear", "tree"}
    coefficients = select_rows(run.table("coefficients"), features="ab", column="a")["per_unit"]
    assert coefficients.mean() == pytest.approx(10, abs=1)
    assert "Rules" in run._repr_html_()


@pytest.mark.slow
def test_reopened_run_requires_trust_for_custom_classes(project):
    project.add_audio()
    data = make_data(project.rows, features={"loud": Loudness(), "c": Columns(["c"])})
    for run in (affectnet.fit(data, **RUN_OPTIONS), affectnet.ablate(data, study={"subsets": ["loud"]}, **RUN_OPTIONS)):
        with pytest.raises(InputError, match=r"custom_components\.Loudness.*trust=True"):
            _ = affectnet.Run(run.path).predictor
        assert len(affectnet.Run(run.path, trust=True).predictor.predict(project.rows[:3])) == 3


@pytest.mark.slow
def test_local_objects_work_in_process_and_are_rejected_by_command():
    class FrozenModel(AffectModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    data = make_data(make_rows())
    lambda_model = make_model(loss=lambda predictions, targets: (predictions - targets).abs().mean())
    for model, local_name in ((lambda_model, "<lambda>"), (FrozenModel(), "FrozenModel")):
        run = affectnet.ablate(data, model, **RUN_OPTIONS)
        config_path = run.path / "config.yaml"
        assert any(line.startswith("#") and local_name in line for line in config_path.read_text().splitlines())
        assert run.predictor.predict(make_rows())["valence"].notna().all()
        process = run_train_script("ablate", "--config", config_path, "--trust", check=False)
        assert process.returncode == 1
        assert local_name in process.stderr
        assert "Traceback" not in process.stderr
    # The subclass's optimizer, with its learning rate of 0, was used.
    assert select_rows(run.results, split="test", fold="all", metric="ccc")["value"].max() < 0.3


@pytest.mark.slow
def test_config_stores_modified_features_and_callback_instances(project, tiny):
    encoder = TextEncoder(tiny("bert"))
    encoder.max_tokens = 3
    early_stopping = EarlyStopping("val/valence/ccc", mode="max", min_delta=9.0, patience=1)
    trainer = RUN_OPTIONS["trainer"] | {"callbacks": [early_stopping]}
    run = affectnet.fit(make_data(project.rows, features={"words": encoder}), trainer=trainer, report=False)
    assert max(run.provenance["best_epochs"]["valence"]) <= 2
    run_train_script("fit", "--config", run.path / "config.yaml", "--out", "repeated", "--report", "false")
    assert_frame_equal(affectnet.Run("repeated").results, run.results, atol=1e-5)


def test_keyboard_interrupt_propagates_to_caller():
    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without this handler.
    callback = LambdaCallback(on_train_epoch_end=raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        affectnet.fit(make_data(make_rows()), trainer={"callbacks": [callback]})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_distributed_script_returns_run_on_every_rank(project):
    project.write_arguments("fit")
    Path("script.py").write_text(TWO_PROCESS_SCRIPT)
    run_train_script(script="script.py")
    assert Path("runs0.txt").read_text().count("rmse") == 2
    assert Path("runs1.txt").read_text() == Path("runs0.txt").read_text()


@pytest.mark.parametrize(
    ("invalid_call", "expected_pattern"),
    [
        (lambda: affectnet.fit(make_data(make_rows()), max_epochs=3), "trainer={'max_epochs'"),
        (lambda: affectnet.fit(make_data(make_rows()), trainer={"max_epoch": 3}), "'max_epoch'.*'max_epochs'"),
        (lambda: affectnet.ablate(make_rows()), "data .*AffectData.*DataFrame"),
        (lambda: affectnet.ablate(make_data(make_rows()), study={"subsets": "single"}), "'single'.*'singles'"),
        (lambda: AffectData("m.csv", ["valence"], [Columns(["a"])]), "data.features"),
        (lambda: AffectData("m.csv", {"valence": "regresion"}, COLUMN_FEATURES), "'regresion'.*'regression'"),
        (lambda: AffectData("m.csv", ["valence"], COLUMN_FEATURES, seeds="five"), "data.seeds .*'five'"),
        (lambda: AffectModel(fusion="concat"), "'concat'.*'concatenate'"),
        (lambda: AffectModel(select_classes_by="f1"), "'f1'.*'wf1'"),
        (lambda: SpeechEncoder("openai/whisper-base", layer="first"), "SpeechEncoder.*layer .*'first'"),
        (lambda: AffectModel(hidden=64), "model.hidden .*64"),
        (lambda: AffectModel(class_weights="balanced"), "model.class_weights .*'balanced'"),
        (lambda: affectnet.ablate(make_data(make_rows()), study={"subset": []}), "'subset'.*'subsets'"),
        (lambda: affectnet.Run("nowhere"), "nowhere"),
    ],
)
def test_invalid_argument_error_names_parameter_and_value(invalid_call, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        invalid_call()


def test_string_and_pandas_index_are_coerced_to_lists():
    rows = make_rows()
    data = make_data(rows, "valence", {"x": Columns(rows.columns[3:5])}, folds=np.int64(2))
    run = affectnet.fit(data, **RUN_OPTIONS)
    data_config = yaml.safe_load((run.path / "config.yaml").read_text())["data"]
    assert data_config["targets"] == ["valence"]
    assert data_config["features"]["x"]["init_args"]["names"] == ["a", "b"]
    assert isinstance(run.results, pd.DataFrame)


def test_callback_state_is_not_shared_between_calls():
    trainer = {"max_epochs": 12, "callbacks": [EarlyStopping("val/valence/ccc", mode="max", patience=2)]}
    first_run, second_run = (affectnet.fit(make_data(make_rows()), trainer=trainer, report=False) for _ in range(2))
    assert_frame_equal(first_run.results, second_run.results)


def test_run_keeps_class_that_notebook_redefines(monkeypatch):
    def define_head_in_main(factor):
        source = f"class Head(torch.nn.Linear):\n def forward(self, x): return {factor} * super().forward(x)"
        cell_globals = {"torch": torch, "__name__": "__main__"}
        exec(source, cell_globals)
        monkeypatch.setattr(sys.modules["__main__"], "Head", cell_globals["Head"], raising=False)
        return cell_globals["Head"]

    rows = assign_split(make_rows())
    run = affectnet.fit(make_data(rows), make_model(head=define_head_in_main(1)), **RUN_OPTIONS)
    define_head_in_main(-1)
    expected = select_rows(run.predictions, split="test", fold="all")
    predictions = run.predictor.predict(rows).set_index("id")["valence"]
    np.testing.assert_allclose(predictions[expected["id"]], expected["prediction"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["untrusted.loss", {"ratings": "untrusted.loss"}, {"class_path": "untrusted"}])
def test_stored_component_requires_trust_in_every_notation(loss):
    data = make_data(make_rows())
    checkpoint_path = affectnet.fit(data, **RUN_OPTIONS).path / "model.ckpt"
    checkpoint = torch.load(checkpoint_path)
    checkpoint["hyper_parameters"]["loss"] = loss
    torch.save(checkpoint, checkpoint_path)
    with pytest.raises(InputError, match=r"untrusted.*trust=True"):
        AffectModel.load_from_checkpoint(checkpoint_path)
    with pytest.raises(InputError, match=r"model\.loss.*untrusted"):
        affectnet.test(data, ckpt_path=checkpoint_path)

    study_path = affectnet.ablate(data, **RUN_OPTIONS).path
    config_path = study_path / "best/valence.yaml"
    config = yaml.safe_load(config_path.read_text())
    config["model"]["loss"] = loss
    config_path.write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=r"untrusted.*trust=True"):
        _ = affectnet.Run(study_path).predictor


def test_replaced_run_raises_and_explain_does_not_replace_fit():
    data = make_data(make_rows())
    first_run = affectnet.fit(data, out="run", **RUN_OPTIONS)
    affectnet.fit(data, seed=1, out="run", overwrite=True, **RUN_OPTIONS)
    with pytest.raises(InputError, match="replaced"):
        _ = first_run.results
    with pytest.raises(InputError, match=r"run .*--out"):
        affectnet.explain(data, out="run")


def test_extension_dtypes_match_numpy_dtypes():
    rows = make_rows()
    extension_rows = rows.convert_dtypes(dtype_backend="pyarrow").assign(c=pd.arrays.SparseArray(rows["c"]), unused=1j)
    extension_rows.attrs["source"] = Path()
    targets = {"valence": "auto", "emotion": np.sort(rows["emotion"].unique())}
    expected, run = (affectnet.fit(make_data(table, targets), **RUN_OPTIONS) for table in (rows, extension_rows))
    assert_frame_equal(run.results, expected.results)
