"""Learning rate schedules, custom optimizers and schedulers, and gradient accumulation."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import RunOutput, assign_split, make_component, make_rows, run_train_script
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from python_api import QUIET_TRAINER_OPTIONS
from torch import nn
from torch.optim import lr_scheduler

from affectnet import AffectData, AffectModel, InputError
from affectnet.features import Columns

FEATURES = {"ab": Columns(["a", "b"])}
PLATEAU_SCHEDULER = make_component("ReduceLROnPlateau", factor=0.5, patience=0, threshold=0.2)


def make_data(rows=None, targets=("valence",), **settings):
    return AffectData(make_rows() if rows is None else rows, list(targets), FEATURES, seeds=1, **settings)


def fit_model(model, data, ckpt_path=None, **options):
    trainer = Trainer(accelerator="cpu", num_sanity_val_steps=0, **QUIET_TRAINER_OPTIONS | options)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer


def make_unbalanced_rows():
    """Return rows of which only a third have an arousal rating."""
    rows = assign_split(make_rows(1100))
    rows.loc[rows.index % 3 > 0, "arousal"] = np.nan
    return rows


@pytest.mark.parametrize(
    ("settings", "max_epochs", "expected_epochs"),
    [
        ({"decay_epochs": 3}, None, 3),
        ({"decay_epochs": 3}, 2, 2),
        ({"decay_epochs": 102, "patience": None}, None, 102),
        ({"patience": 99}, None, 80),
        ({"patience": 99}, 82, 82),
        ({"patience": 99, "learning_rate": 1e-4}, 82, 82),
        ({"patience": 99, "fusion": "concatenate"}, 82, 82),
        ({"patience": None}, 82, 82),
        ({"patience": None}, None, 100),
        ({"patience": None, "decay_epochs": 2}, None, 2),
    ],
)
def test_epoch_count_follows_schedule_and_max_epochs(settings, max_epochs, expected_epochs):
    trainer = fit_model(AffectModel(**settings), make_data(assign_split(make_rows())), max_epochs=max_epochs)
    assert trainer.current_epoch == expected_epochs


@pytest.mark.parametrize(("max_epochs", "expected"), [(None, 80), (-1, 80), (5, 80), (90, 90), (1000, 1000)])
def test_max_epochs_above_auto_length_extends_schedule(max_epochs, expected):
    model = AffectModel()
    fit_model(model, make_data(), max_epochs=max_epochs, max_steps=2)
    assert model.decay_epochs_by_group == [expected]


def test_max_epochs_above_explicit_decay_epochs_raises():
    with pytest.raises(InputError, match=r"trainer\.max_epochs=82.*model\.decay_epochs=3"):
        fit_model(AffectModel(decay_epochs=3), make_data(), max_epochs=82)


def test_resuming_finished_schedule_with_larger_max_epochs_raises():
    data = make_data(assign_split(make_rows()), batch_size=2)
    trainer = fit_model(model := AffectModel(), data, limit_train_batches=1)
    trainer.save_checkpoint("finished.ckpt")
    (decay_epochs,) = model.decay_epochs_by_group
    with pytest.raises(InputError, match=rf"trainer\.max_epochs={decay_epochs + 1}.*{decay_epochs} epochs"):
        fit_model(AffectModel(), data, "finished.ckpt", max_epochs=decay_epochs + 1)

    fit_model(resumed := AffectModel(), data, "finished.ckpt")
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("accumulated_batches", "max_steps_per_epoch"), [(1, 15), (4, 4)])
def test_target_with_fewer_rows_trains_as_it_would_alone(accumulated_batches, max_steps_per_epoch):
    rows, head_weights = make_unbalanced_rows(), []
    for targets in (["valence", "arousal"], ["arousal"]):
        model = AffectModel(projection_width=4)
        trainer = fit_model(model, make_data(rows, targets), max_epochs=26, accumulate_grad_batches=accumulated_batches)
        head_weights.append(model.networks[-1].head.weight)
        assert model.decay_epochs_by_group == [26, 70][-len(targets) :]
        assert trainer.global_step <= 26 * max_steps_per_epoch
    torch.testing.assert_close(*head_weights)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_learning_rate_monitor_logs_decayed_rate(interval):
    logger, monitor = CSVLogger("logs"), LearningRateMonitor(interval)
    model = AffectModel(learning_rate=0.01, decay_epochs=4)
    trainer = fit_model(model, make_data(batch_size=16), logger=logger, callbacks=[monitor], log_every_n_steps=1)
    logged_rates = pd.read_csv(f"{logger.log_dir}/metrics.csv")["lr-AdamW/pg1"].dropna()
    point_count = trainer.global_step if interval == "step" else 4
    np.testing.assert_allclose(logged_rates, np.linspace(0.01, 0, point_count, endpoint=False))


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "interval"),
    [
        (
            partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0),
            partial(lr_scheduler.StepLR, step_size=1),
            "epoch",
        ),
        (lambda groups: torch.optim.RMSprop(groups, lr=0.02), partial(lr_scheduler.ExponentialLR, gamma=0.5), "epoch"),
        (
            partial(torch.optim.Adam, weight_decay=0),
            partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=50),
            "step",
        ),
    ],
    ids=["SGD-StepLR", "RMSprop-ExponentialLR", "Adam-OneCycleLR"],
)
def test_custom_optimizer_and_scheduler_match_torch_reference(optimizer, scheduler, interval):
    model = AffectModel(
        fusion="concatenate", head=nn.Linear, class_weights=False, optimizer=optimizer, lr_scheduler=scheduler
    )
    member, heads, epoch_batches = 2, [], []

    def record_head(*_):
        heads.append(copy.deepcopy(model.networks[0].head.member_modules[member]))

    def record_batch(trainer, module, batches, batch_idx):
        inputs = model.networks[0].scaler(batches[0].features)[member]
        epoch_batches[-1].append((inputs, batches[0].targets[member].long()))

    recorder = LambdaCallback(
        on_train_start=record_head,
        on_train_epoch_start=lambda *_: epoch_batches.append([]),
        on_train_batch_start=record_batch,
        on_train_end=record_head,
    )
    fit_model(model, make_data(targets=["emotion"], batch_size=16), max_epochs=3, callbacks=[recorder])

    reference_head, trained_head = heads
    reference_optimizer = optimizer(reference_head.parameters())
    reference_scheduler = scheduler(reference_optimizer)
    for batches in epoch_batches:
        for inputs, labels in batches:
            reference_optimizer.zero_grad()
            nn.functional.cross_entropy(reference_head(inputs), labels).backward()
            reference_optimizer.step()
            if interval == "step":
                reference_scheduler.step()
        if interval == "epoch":
            reference_scheduler.step()
    torch.testing.assert_close(trained_head.state_dict(), reference_head.state_dict())


@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"])
def test_elementwise_optimizer_is_used_with_its_learning_rate(name):
    model = AffectModel(optimizer=make_component(name, lr=0.02))
    (optimizer,) = fit_model(model, make_data(), max_epochs=1).optimizers
    assert type(optimizer) is getattr(torch.optim, name)
    assert {param_group["lr"] for param_group in optimizer.param_groups} == {0.02}
    assert (model.settings["optimizer"], model.settings["learning_rate"]) == (
        {"class_path": f"torch.optim.{name}"},
        0.02,
    )


def test_plateau_scheduler_acts_on_each_member_separately():
    all_folds = make_data()
    spec = all_folds.extract_features().spec
    single_fold = all_folds.select_model_group(spec.model_groups[0], spec.fold_seeds[2:3])
    states, final_rates = [], []
    for data, member in [(all_folds, 2), (single_fold, 0)]:
        model = AffectModel(projection_width=8, learning_rate=0.05, lr_scheduler=PLATEAU_SCHEDULER)
        (optimizer,) = fit_model(model, data, max_epochs=10, accumulate_grad_batches=2).optimizers
        states.append({key: tensor[member] for key, tensor in model.state_dict().items()})
        final_rates.append({param_group["member"]: param_group["lr"] for param_group in optimizer.param_groups})
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)
    assert final_rates[0][2] == final_rates[1][0] < 0.05
    assert len(set(final_rates[0].values())) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheduler", [PLATEAU_SCHEDULER, make_component("StepLR", step_size=2)], ids=["plateau", "step"]
)
def test_resumed_scheduler_matches_uninterrupted_fit(project, scheduler):
    project.config["model"] |= {"optimizer": make_component("SGD", momentum=0.9), "lr_scheduler": scheduler}
    uninterrupted = project.fit("uninterrupted", "--trainer.max_epochs", 8)
    checkpoint = project.fit("resumed", "--trainer.max_epochs", 3).checkpoint
    resumed = project.fit("resumed", "--ckpt_path", checkpoint, "--trainer.max_epochs", 8)
    pd.testing.assert_frame_equal(resumed.predictions, uninterrupted.predictions, check_exact=True)
    assert AffectModel.load_from_checkpoint(checkpoint).settings["optimizer"]["class_path"] == "torch.optim.SGD"


@pytest.mark.parametrize(("monitor", "mode"), [("val/valence/ccc", "max"), ("val/valence/rmse", "min")])
def test_plateau_mode_follows_monitored_metric(monitor, mode):
    model = AffectModel(lr_scheduler=make_component("lightning.pytorch.cli.ReduceLROnPlateau", monitor=monitor))
    assert model.settings["lr_scheduler"]["init_args"] == {"mode": mode}


@pytest.mark.slow
def test_accumulation_on_two_processes_matches_one_process(project):
    project.rows.loc[project.rows.index % 2 == 0, "arousal"] = np.nan
    project.data |= {"targets": ["valence", "arousal"], "batch_size": 10}
    project.config["model"]["lr_scheduler"] = PLATEAU_SCHEDULER
    project.config["trainer"] |= {"accelerator": "cpu", "accumulate_grad_batches": 2}
    run_train_script(*project.write_arguments("fit", "--out", "ddp", "--report", "false", "--trainer.devices", 2))
    pd.testing.assert_frame_equal(RunOutput("ddp").results, project.fit().results, atol=1e-4, rtol=1e-4)


def test_accumulation_scheduler_changes_step_count():
    callbacks = [GradientAccumulationScheduler({1: 2})]
    trainer = fit_model(
        AffectModel(), make_data(assign_split(make_rows()), batch_size=13), max_epochs=2, callbacks=callbacks
    )
    assert (trainer.num_training_batches, trainer.global_step) == (4, 4 + 2)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"optimizer": "LBFGS"}, r"model\.optimizer.*LBFGS"),
        ({"optimizer": "Adafactor"}, r"model\.optimizer.*Adafactor"),
        ({"optimizer": "Muon"}, r"model\.optimizer.*Muon"),
        ({"optimizer": "SparseAdam"}, r"model\.optimizer.*SparseAdam"),
        ({"optimizer": "Rprop"}, r"Rprop.*model\.weight_decay"),
        ({"optimizer": "Adamm"}, r"model\.optimizer.*'Adamm'"),
        ({"optimizer": make_component("SGD", momentm=0.9)}, r"model\.optimizer.*momentm"),
        ({"optimizer": make_component("SGD", lr="fast")}, r"lr.*'fast'"),
        ({"lr_scheduler": "StepLR"}, r"model\.lr_scheduler.*step_size"),
        ({"lr_scheduler": "ConstantLR", "decay_epochs": 2}, r"model\.decay_epochs=2.*model\.lr_scheduler"),
        ({"lr_scheduler": make_component("ConstantLR", interval="batch")}, r"interval.*'batch'"),
        ({"lr_scheduler": make_component("ConstantLR", monitor="loss")}, r"ConstantLR.*monitor"),
        ({"lr_scheduler": make_component("OneCycleLR", max_lr=0.1, total_steps=3)}, "total_steps=3"),
        ({"lr_scheduler": make_component("ReduceLROnPlateau", monitor="val_loss")}, "'val_loss'.*val/valence/loss"),
    ],
)
def test_unsupported_optimizer_or_scheduler_raises(settings, pattern):
    with pytest.raises(InputError, match=pattern):
        fit_model(AffectModel(**settings), make_data(), max_epochs=2)
