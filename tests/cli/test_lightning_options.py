"""Lightning's optimizers, schedulers, callbacks, loggers and Trainer arguments, from the command line and Python."""

import inspect

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import RunOutput, assign_split, make_rows, run_train_script, select_rows
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from pandas.testing import assert_frame_equal

import affectnet
from affectnet import AffectData, AffectModel, InputError
from affectnet.cli import main
from affectnet.features import Columns

MONITOR = "val/valence/ccc"


@pytest.fixture
def project(project):
    project.rows = assign_split(project.rows)
    return project


def make_callback_options(class_name, **init_args):
    return [f"--trainer.callbacks+={class_name}", *(f"--trainer.callbacks.{k}={v}" for k, v in init_args.items())]


def read_logged_metrics(run_path):
    return pd.read_csv(run_path / "logs/version_0/metrics.csv")


def read_learning_rates(run_path):
    return read_logged_metrics(run_path).filter(like="lr-").dropna().iloc[:, 0].to_numpy()


def read_tensorboard_scalars(directory):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = event_accumulator.EventAccumulator(str(directory)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def fit_from_python(**trainer):
    data = AffectData(assign_split(make_rows()), ["valence"], {"ab": Columns(["a", "b"])}, batch_size=16, seeds=1)
    return affectnet.fit(data, out="run", trainer={"max_epochs": 4, "accelerator": "cpu"} | trainer, report=False)


@pytest.mark.parametrize("command", ["fit", pytest.param("ablate", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        ["--optimizer", "SGD", "--optimizer.momentum", "0.9"],
        ["--lr_scheduler", "StepLR", "--lr_scheduler.step_size=1"],
        ["--trainer.accumulate_grad_batches", "2"],
    ],
    ids=["optimizer", "lr_scheduler", "accumulation"],
)
def test_optimization_option_takes_effect_and_saved_config_repeats_it(project, command, options):
    default_run = project.run(command, "default")
    run = project.run(command, "run", *options)
    assert not run.predictions.equals(default_run.predictions)
    main([command, "--config", "run/config.yaml", "--out", "repeated", "--report", "false"])
    assert_frame_equal(RunOutput("repeated").predictions, run.predictions, check_exact=True)


def test_learning_rate_monitor_logs_scheduler_rates(project):
    project.config["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}
    project.config["lr_scheduler"] = {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}}
    run = project.fit("run", *make_callback_options("LearningRateMonitor", logging_interval="epoch"))
    np.testing.assert_allclose(read_learning_rates(run.directory), [0.1, 0.05, 0.025, 0.0125])


def test_learning_rate_monitor_logs_default_linear_decay():
    data = AffectData(make_rows(), ["valence"], {"a": Columns(["a"])}, folds=2, seeds=1)
    model = AffectModel(learning_rate=0.01, decay_epochs=4)
    run = affectnet.fit(data, model, trainer={"callbacks": [LearningRateMonitor("epoch")]}, report=False)
    np.testing.assert_allclose(read_learning_rates(run.path), [0.01, 0.0075, 0.005, 0.0025])


def test_model_checkpoint_saves_best_epoch_that_predicts(project):
    expected = project.fit("default").predictions
    run = project.fit("run", *make_callback_options("ModelCheckpoint", monitor=MONITOR, mode="max"))
    assert_frame_equal(run.predictions, expected, check_exact=True)

    (checkpoint_path,) = run.directory.glob("logs/version_0/checkpoints/*.ckpt")
    assert torch.load(checkpoint_path)["epoch"] == read_logged_metrics(run.directory)[MONITOR].dropna().argmax()
    predictions = affectnet.Predictor(checkpoint_path).predict(project.rows).set_index("id")["valence"]
    test_rows = select_rows(expected, split="test", fold="all")
    np.testing.assert_allclose(predictions[test_rows["id"]], test_rows["prediction"], rtol=1e-5)


def test_fit_resumes_from_model_checkpoint_file(project):
    run = project.fit("run", *make_callback_options("ModelCheckpoint", save_top_k=-1, dirpath="epochs"))
    (checkpoint_path,) = project.directory.glob("epochs/epoch=1-*.ckpt")
    assert_frame_equal(project.fit("resumed", "--ckpt_path", checkpoint_path).predictions, run.predictions)


def test_model_checkpoint_instance_writes_to_its_directory(tmp_path):
    fit_from_python(callbacks=[ModelCheckpoint(tmp_path / "checkpoints", "{epoch}", save_top_k=-1)])
    assert sorted(path.stem for path in (tmp_path / "checkpoints").iterdir()) == [f"epoch={n}" for n in range(4)]


def test_early_stopping_option_ends_fit(project):
    options = make_callback_options("EarlyStopping", monitor=MONITOR, mode="max", min_delta=9, patience=1)
    assert read_logged_metrics(project.fit("run", *options).directory)["epoch"].max() == 1


def test_min_epochs_delays_early_stopping():
    run = fit_from_python(min_epochs=3, callbacks=[EarlyStopping(MONITOR, min_delta=9, patience=1, mode="max")])
    assert read_logged_metrics(run.path)["epoch"].max() == 2


@pytest.mark.parametrize("callback_class", [EarlyStopping, ModelCheckpoint])
def test_unlogged_monitor_is_rejected_with_logged_metrics(project, capsys, callback_class):
    options = make_callback_options(callback_class.__name__, monitor="val_loss")
    error = project.get_error(capsys, "--out", "run", *options)
    assert "'val_loss'" in error
    assert "val/valence/loss" in error
    with pytest.raises(InputError, match=r"'val_loss'.*val/valence/loss"):
        fit_from_python(callbacks=[callback_class(monitor="val_loss")])
    assert not (project.directory / "run/config.yaml").exists()


@pytest.mark.slow
def test_tensorboard_logger_receives_curves_and_results(project):
    pytest.importorskip("tensorboard")
    options = ["--trainer.logger", "TensorBoardLogger", "--trainer.logger.save_dir", "events"]
    run = project.fit("run", *options)
    scalars = read_tensorboard_scalars("events/lightning_logs/version_0")
    np.testing.assert_allclose(scalars[MONITOR], read_logged_metrics(run.directory)[MONITOR].dropna(), rtol=1e-6)
    assert scalars["result/test/valence/ccc"] == [pytest.approx(run.get_score("ccc"))]

    study_run = project.run("ablate", "study", *options)
    scalars = read_tensorboard_scalars("events/lightning_logs/version_1")
    assert scalars["result/test/valence/ab+c/ccc"] == [pytest.approx(study_run.get_score("ccc", features="ab+c"))]


@pytest.mark.slow
def test_tensorboard_logger_instance_receives_curves_and_config(tmp_path):
    pytest.importorskip("tensorboard")
    logger = TensorBoardLogger(tmp_path / "events")
    fit_from_python(logger=logger)
    assert len(read_tensorboard_scalars(logger.log_dir)["train/valence/loss"]) == 4
    assert logger.hparams["data"]["targets"] == ["valence"]


WANDB_SCRIPT = """
import affectnet
from affectnet.features import Columns
from lightning.pytorch.loggers import WandbLogger

logger = WandbLogger(offline=True, project="test", save_dir="tracking")
data = affectnet.AffectData("manifest.csv", ["valence"], {"a": Columns(["a"])}, seeds=1)
affectnet.fit(data, out="run", trainer={"max_epochs": 2, "accelerator": "cpu", "logger": logger}, report=False)
"""


@pytest.mark.slow
def test_wandb_logger_instance_receives_curves_and_results(project):
    """tests/report/test_wandb.py covers the command line, and the contents of the records."""
    project.write_arguments("fit")
    (project.directory / "script.py").write_text(WANDB_SCRIPT)
    run_train_script(script="script.py")
    (log_path,) = project.directory.glob("tracking/wandb/offline-run-*/*.wandb")
    for key in (MONITOR, "result/test/valence/ccc"):
        assert key.encode() in log_path.read_bytes()


REJECTED_CALLBACKS = {
    "BackboneFinetuning": {},
    "BaseFinetuning": {},
    "BasePredictionWriter": {},
    "BatchSizeFinder": {},
    "EMAWeightAveraging": {},
    "LearningRateFinder": {},
    "ModelPruning": {"pruning_fn": "l1_unstructured"},
    "StochasticWeightAveraging": {"swa_lrs": 0.01},
    "WeightAveraging": {},
}
# These observe a fit, or stop it under a condition that does not occur here.
OBSERVING_CALLBACKS = {
    "Checkpoint": {},
    "DeviceStatsMonitor": {},
    "EarlyStopping": {"monitor": MONITOR, "mode": "max", "patience": 9},
    "LambdaCallback": {},
    "LearningRateMonitor": {},
    "ModelCheckpoint": {},
    "ModelSummary": {},
    "OnExceptionCheckpoint": {"dirpath": "crashes"},
    "ProgressBar": {},
    "RichModelSummary": {},
    "RichProgressBar": {},
    "SpikeDetection": {},
    "TQDMProgressBar": {},
    "ThroughputMonitor": {"batch_size_fn": "builtins.len"},
    "Timer": {"duration": "00:01:00:00"},
}


def test_every_stock_callback_is_covered():
    stock_names = {name for name in callbacks.__all__ if issubclass(getattr(callbacks, name), Callback)}
    assert stock_names == {*REJECTED_CALLBACKS, *OBSERVING_CALLBACKS, "Callback", "GradientAccumulationScheduler"}


@pytest.mark.parametrize("class_name", REJECTED_CALLBACKS)
def test_unsupported_callback_is_rejected_before_training(project, capsys, class_name):
    error = project.get_error(
        capsys, "--out", "run", *make_callback_options(class_name, **REJECTED_CALLBACKS[class_name])
    )
    assert "trainer.callbacks" in error
    assert class_name in error
    assert not (project.directory / "run").exists()


@pytest.mark.slow
def test_observing_callbacks_leave_predictions_unchanged(project):
    expected = project.fit("default").predictions
    for class_name, init_args in OBSERVING_CALLBACKS.items():
        run = project.fit(class_name, *make_callback_options(class_name, **init_args))
        assert_frame_equal(run.predictions, expected, check_exact=True, obj=class_name)


def test_gradient_accumulation_scheduler_matches_trainer_argument(project):
    expected = project.fit("argument", "--trainer.accumulate_grad_batches", 2).predictions
    run = project.fit("callback", *make_callback_options("GradientAccumulationScheduler", scheduling="{0: 2}"))
    assert_frame_equal(run.predictions, expected, check_exact=True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("min_epochs", 3),
        ("min_steps", 10),
        ("max_steps", 2),
        ("max_time", "00:00:00:00"),
        ("limit_train_batches", 0),
        ("limit_val_batches", 0),
        ("limit_test_batches", 0),
        ("limit_predict_batches", 1),
        ("overfit_batches", 1),
        ("val_check_interval", 0.5),
        ("accumulate_grad_batches", 0),
        ("barebones", "true"),
        ("model_registry", "registry"),
        ("plugins", "AsyncCheckpointIO"),
        ("strategy", "ddp_spawn"),
    ],
)
def test_unsupported_trainer_argument_is_rejected_before_training(project, capsys, key, value):
    assert key in inspect.signature(Trainer).parameters
    assert f"trainer.{key}" in project.get_error(capsys, "--out", "run", f"--trainer.{key}={value}")
    assert not (project.directory / "run/config.yaml").exists()


def test_max_steps_limits_fit(project):
    run = project.fit("run", "--trainer.max_steps", 6)  # An epoch has three steps.
    assert_frame_equal(run.predictions, project.fit("epochs", "--trainer.max_epochs", 2).predictions)


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        (make_callback_options("EarlyStopping", monitor=MONITOR), "EarlyStopping"),
        (make_callback_options("ModelCheckpoint"), "ModelCheckpoint"),
        (make_callback_options("LearningRateMonitor"), "LearningRateMonitor"),
        (make_callback_options("RichProgressBar"), "RichProgressBar"),
        (["--trainer.enable_checkpointing", "true"], "trainer.enable_checkpointing"),
        (["--trainer.min_epochs", "2"], "trainer.min_epochs"),
    ],
)
def test_study_rejects_unsupported_setting_before_training(project, capsys, options, expected_name):
    assert expected_name in project.get_error(capsys, "--out", "run", *options, command="ablate")
    assert not (project.directory / "run").exists()


def test_enable_autolog_hparams_controls_logged_config(project):
    for is_enabled in (True, False):
        logger_options = ["--trainer.logger=CSVLogger", f"--trainer.logger.save_dir=logs-{is_enabled}"]
        project.fit(f"run-{is_enabled}", f"--trainer.enable_autolog_hparams={is_enabled}", *logger_options)
        hparams_paths = project.directory.glob(f"logs-{is_enabled}/**/hparams.yaml")
        assert any("data" in yaml.safe_load(path.read_text()) for path in hparams_paths) == is_enabled
