"""EndToEndModel with the Trainer's options, and with a plain Lightning Trainer."""

import numpy as np
import pandas as pd
import pytest
import torch
from end_to_end_project import configure_end_to_end, get_test_predictions
from helpers import ACCELERATOR, assign_split
from lightning.pytorch import Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from affectnet import AffectData, AffectModel, EndToEndModel, InputError, Predictor
from affectnet.features import Columns, TextEncoder

# 55 training rows in batches of 16, for two epochs.
STEP_COUNT = 8


@pytest.fixture
def project(project, tiny):
    project.rows = assign_split(project.rows)
    return configure_end_to_end(project, tiny)


@pytest.fixture
def steps():
    """A record of each optimizer step of an end-to-end fit."""
    records = []

    def record_step(optimizer, args, kwargs):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if len(parameters) > 10:  # Not the trial steps that validate a custom optimizer.
            rates = sorted({float(group["lr"]) for group in optimizer.param_groups})
            records.append({"optimizer": optimizer, "rates": rates})

    with register_optimizer_step_pre_hook(record_step):
        yield records


def create_trainer(**arguments):
    return Trainer(accelerator=ACCELERATOR, devices=1, logger=False, enable_checkpointing=False, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_count", "expected_count"), [(1, STEP_COUNT), (3, 4)])
def test_schedule_spans_accumulated_steps(project, steps, batch_count, expected_count):
    project.fit("run", "--trainer.accumulate_grad_batches", batch_count)
    assert len(steps) == expected_count
    assert steps[-1]["rates"][0] / steps[0]["rates"][0] == pytest.approx(1 / expected_count / 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", torch.inf)])
def test_gradients_are_clipped_before_each_step(project, algorithm, order):
    norms = []

    def record_norm(optimizer, args, kwargs):
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        norms.append(float(torch.nn.utils.get_total_norm(gradients, order)))

    with register_optimizer_step_post_hook(record_norm):
        project.fit("run", "--trainer.gradient_clip_val", 1e-3, "--trainer.gradient_clip_algorithm", algorithm)
    assert norms == pytest.approx([1e-3] * STEP_COUNT, rel=1e-3)


@pytest.mark.slow
def test_custom_optimizer_and_scheduler_set_both_rates(project, steps):
    options = ["--optimizer=SGD", "--optimizer.lr=0.1", "--optimizer.momentum=0.9"]
    project.fit("run", *options, "--lr_scheduler=StepLR", "--lr_scheduler.step_size=1")
    assert type(steps[0]["optimizer"]) is torch.optim.SGD
    np.testing.assert_allclose([step["rates"][:2] for step in steps], [[0.01, 0.1]] * 4 + [[0.001, 0.01]] * 4)


@pytest.mark.slow
def test_plateau_scheduler_and_matrix_optimizer_are_accepted(project, steps):
    options = ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.patience=0", "--lr_scheduler.threshold=1"]
    project.fit("run", "--optimizer=Adafactor", *options, "--model.epochs=3")
    assert steps[-1]["rates"][-1] < steps[0]["rates"][-1]


@pytest.mark.slow
def test_bfloat16_approximates_float32(project):
    full = get_test_predictions(project.fit("full"))
    mixed = get_test_predictions(project.fit("mixed", "--trainer.precision", "bf16-mixed"))
    assert not np.allclose(mixed, full, atol=1e-5)
    assert np.corrcoef(mixed, full)[0, 1] > 0.98


@pytest.mark.slow
def test_model_checkpoint_file_predicts_like_run(project):
    options = ["--trainer.callbacks.monitor=val/valence/ccc", "--trainer.callbacks.mode=max"]
    run = project.fit("run", "--trainer.callbacks+=ModelCheckpoint", *options, "--model.epochs=4")
    (path,) = run.directory.glob("logs/*/checkpoints/*.ckpt")
    expected = get_test_predictions(run)
    predictions = Predictor(path).predict(project.rows).set_index("id").loc[expected.index]
    np.testing.assert_allclose(predictions["valence"], expected, atol=1e-3)
    assert (predictions["valence_low"] < predictions["valence_high"]).all()


@pytest.mark.slow
def test_plain_trainer_matches_fit_command(project, tiny):
    run = project.fit()
    features = {"c": Columns(["c"]), "words": TextEncoder(**project.words["init_args"])}
    data = AffectData(project.rows, ["valence"], features, batch_size=16)
    model, trainer = EndToEndModel(**project.model), create_trainer()
    trainer.fit(model, data)
    assert trainer.test(model, data)[0]["test/valence/ccc"] == pytest.approx(run.get_score("ccc"), abs=1e-4)

    trainer.save_checkpoint("plain.ckpt")
    expected = get_test_predictions(run)
    for loaded in (model, *map(EndToEndModel.load_from_checkpoint, ("plain.ckpt", run.checkpoint))):
        predictions = pd.concat(create_trainer().predict(loaded, data)).set_index("id")
        np.testing.assert_allclose(predictions.loc[expected.index, "valence"], expected, atol=1e-3)
    (scores,) = create_trainer().test(EndToEndModel(**project.model), data, ckpt_path="plain.ckpt")
    assert scores["test/valence/ccc"] == pytest.approx(run.get_score("ccc"), abs=1e-4)


def test_plain_trainer_does_not_ignore_trainable_layers(project):
    data = AffectData(project.rows, ["valence"], {"words": TextEncoder(**project.words["init_args"])})
    with pytest.raises(InputError, match=r"'words'.*EndToEndModel"):
        create_trainer(max_epochs=1).fit(AffectModel(), data)
