"""AffectModel under Lightning's Trainer and stock callbacks, against affectnet.fit."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assign_split, make_rows, select_rows
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pandas.testing import assert_frame_equal
from python_api import QUIET_TRAINER_OPTIONS

import affectnet
from affectnet import AffectData, AffectModel, InputError, Predictor
from affectnet.features import Columns, TextEncoder
from affectnet.runtime.lightning_compat import disable_sigterm_handler, is_subprocess_ddp

SETTINGS = {"projection_width": 16, "learning_rate": 0.05, "patience": 2}
ROWS = make_rows()


def make_data(rows=ROWS, targets=("valence", "emotion")):
    return AffectData(rows, targets, {"ab": Columns(["a", "b"]), "c": Columns(["c"])}, seeds=1, batch_size=16)


def make_trainer(**options):
    return Trainer(**{"accelerator": "cpu", "max_epochs": 3} | QUIET_TRAINER_OPTIONS | options)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, assign_split(ROWS)], ids=["cross-validation", "fixed split"])
def test_default_trainer_matches_affectnet_fit(rows):
    run = affectnet.fit(make_data(rows), AffectModel(**SETTINGS), trainer={"accelerator": "cpu"}, report=False)
    data, model, trainer = make_data(rows), AffectModel(**SETTINGS), Trainer(accelerator="cpu")
    trainer.fit(model, data)
    assert max(map(max, run.provenance["best_epochs"].values())) < trainer.current_epoch < 100

    for split, evaluate in (("val", trainer.validate), ("test", trainer.test)):
        results = select_rows(run.results, split=split, fold="all")
        expected_metrics = {f"{split}/{row.target}/{row.metric}": row.value for row in results.itertuples()}
        assert evaluate(model, data) == [pytest.approx(expected_metrics, rel=1e-6)]
    expected = run.predictor.predict(rows).drop(columns="error")
    assert_frame_equal(pd.concat(trainer.predict(model, data)), expected, check_dtype=False)
    # The file of Lightning's default ModelCheckpoint also holds the best, calibrated weights.
    checkpoint_predictions = Predictor(trainer.checkpoint_callback.best_model_path).predict(rows)
    assert_frame_equal(checkpoint_predictions.drop(columns="error"), expected)


def test_forward_returns_differentiable_ensemble_scores(tiny):
    features = {"ab": Columns(["a", "b"]), "words": TextEncoder(tiny("bert"))}
    data = AffectData(ROWS, ["valence", "emotion"], features, seeds=1)
    model, trainer = AffectModel(robust_scaling=False), make_trainer()
    trainer.fit(model, data)
    expected = pd.concat(trainer.predict(model, data))
    (batch,) = data.predict_dataloader()
    original_words = batch.features["words"].clone()
    scores = model.train()(batch.features)
    np.testing.assert_allclose(scores["valence"].detach(), expected["valence"], atol=1e-4)
    np.testing.assert_allclose(scores["emotion"].detach(), expected.filter(like="_prob_"), atol=1e-6)
    assert batch.features["words"].equal(original_words)
    assert model.networks[0].training

    matrix = torch.cat(list(batch.features.values()), dim=1).requires_grad_()
    model(matrix)["valence"].sum().backward()
    step = 1e-3 * torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0)) * matrix.std(0).detach()
    central_difference = (model(matrix + step)["valence"] - model(matrix - step)["valence"]) / 2
    assert np.corrcoef(central_difference.detach(), (matrix.grad * step).sum(1))[0, 1] > 0.98
    assert matrix.grad[:, 2:].abs().sum() > 0
    with pytest.raises(InputError, match="'words': 96"):
        model(torch.zeros(3, 5))


def test_network_does_not_modify_training_batch():
    data, model = make_data(), AffectModel()
    make_trainer(max_epochs=1).fit(model, data)
    batch = next(iter(data.feature_store.create_loader("train")))[0]
    original_features = batch.features.clone()
    model.networks[0].train()(batch.features)
    assert batch.features.equal(original_features)


@pytest.mark.slow
def test_seed_is_read_at_fit_start_and_retained_by_trained_model():
    def fit_and_test(data, seed):
        seed_everything(seed)
        model = AffectModel()
        make_trainer().fit(model, data)
        return model, make_trainer().test(model, data)

    data = make_data()
    first_model, first_metrics = fit_and_test(data, 1)
    assert fit_and_test(data, 2)[1] != first_metrics
    assert fit_and_test(make_data(), 1)[1] == first_metrics
    seed_everything(3)
    assert make_trainer().test(first_model, data) == first_metrics


@pytest.mark.slow
def test_checkpoint_resumes_tests_other_corpus_and_predicts_unlabeled_rows():
    uninterrupted, resumed, checkpoint_callback = AffectModel(), AffectModel(), ModelCheckpoint("saved")
    make_trainer(max_epochs=6).fit(uninterrupted, make_data())
    make_trainer(callbacks=[checkpoint_callback], enable_checkpointing=True).fit(AffectModel(), make_data())
    trainer = make_trainer(max_epochs=6)
    trainer.fit(resumed, make_data(), ckpt_path=checkpoint_callback.best_model_path)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())

    trainer.save_checkpoint("model.ckpt")
    new_rows = make_rows(40, seed=5).assign(split="test")
    expected = Predictor("model.ckpt").predict(new_rows)
    for model, path in ((AffectModel.load_from_checkpoint("model.ckpt"), None), (AffectModel(), "model.ckpt")):
        (metrics,) = make_trainer().test(model, make_data(new_rows), ckpt_path=path)
        assert metrics["test/emotion/accuracy"] == pytest.approx((expected["emotion"] == new_rows["emotion"]).mean())
    unlabeled_data = make_data(new_rows[["id", "a", "b", "c"]], [])
    predictions = pd.concat(make_trainer().predict(AffectModel(), unlabeled_data, ckpt_path="model.ckpt"))
    np.testing.assert_allclose(predictions["valence"], expected["valence"], atol=1e-4)


def test_weights_only_checkpoint_holds_best_weights():
    model, checkpoint_callback = AffectModel(**SETTINGS), ModelCheckpoint("saved", save_weights_only=True)
    make_trainer(max_epochs=10, callbacks=[checkpoint_callback], enable_checkpointing=True).fit(model, make_data())
    loaded = AffectModel.load_from_checkpoint(checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_logged_metrics_are_member_means_under_declared_names():
    data, model, trainer = make_data(), AffectModel(), make_trainer()
    trainer.fit(model, data)
    assert set(trainer.callback_metrics) == set(model.get_logged_metric_names(model.ensemble_spec.targets))
    for target, evaluation in zip(model.ensemble_spec.targets, model.evaluations, strict=True):
        for name, values in evaluation.metrics.items():
            assert trainer.callback_metrics[f"val/{target.name}/{name}"] == pytest.approx(values.mean().item())


def test_stock_callbacks_monitor_logged_metrics():
    early_stopping = EarlyStopping("val/valence/ccc", mode="max", min_delta=2, patience=2)
    checkpoint_callback = ModelCheckpoint("saved", monitor="val/emotion/wf1", mode="max")
    trainer = make_trainer(max_epochs=10, callbacks=[early_stopping, checkpoint_callback], enable_checkpointing=True)
    trainer.fit(AffectModel(), make_data())
    assert trainer.current_epoch == 3
    assert checkpoint_callback.best_model_score >= trainer.callback_metrics["val/emotion/wf1"]
    assert len(Predictor(checkpoint_callback.best_model_path).predict(ROWS)) == len(ROWS)


def test_fit_after_validate_and_second_fit_both_improve_ccc():
    data, model = make_data(targets=["valence"]), AffectModel(learning_rate=1e-3, weight_averaging=1)
    scores = [make_trainer().validate(model, data)[0]["val/valence/ccc"]]
    for _ in range(2):
        make_trainer(max_epochs=2).fit(model, data)
        scores.append(make_trainer().validate(model, data)[0]["val/valence/ccc"])
    assert scores[0] + 0.1 < scores[1] < scores[2] - 0.01


def test_subclasses_train_save_and_predict():
    class CustomData(AffectData):
        def __init__(self, rows):
            super().__init__(rows, ["valence"], {"a": Columns(["a"])}, seeds=1)

        def state_dict(self):
            return {"custom_key": 1}

    class CustomModel(AffectModel):
        def __init__(self, width=4):
            super().__init__(projection_width=width)

    model, trainer = CustomModel(6), make_trainer()
    trainer.fit(model, CustomData(ROWS))
    trainer.save_checkpoint("model.ckpt")
    expected = pd.concat(trainer.predict(model, CustomData(ROWS)))["valence"]
    run = affectnet.fit(CustomData(ROWS), CustomModel(6), trainer={"max_epochs": 3, "accelerator": "cpu"}, report=False)
    for predictor in (Predictor("model.ckpt"), run.predictor):
        np.testing.assert_allclose(predictor.predict(ROWS)["valence"], expected, atol=1e-4)
    assert CustomModel.load_from_checkpoint("model.ckpt").hparams["projection_width"] == 6


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"gradient_clip_val": 1}, r"trainer\.gradient_clip_val=1"),
        ({"limit_val_batches": 0}, r"trainer\.limit_val_batches"),
        ({"val_check_interval": 1}, r"trainer\.val_check_interval"),
        ({"val_check_interval": {"seconds": 1}}, r"trainer\.val_check_interval"),
        ({"check_val_every_n_epoch": 4}, r"trainer\.max_epochs.*check_val_every_n_epoch=4"),
        ({"precision": "64-true"}, r"trainer\.precision.*'64-true'"),
        ({"callbacks": [StochasticWeightAveraging(0.01)]}, r"StochasticWeightAveraging.*model\.weight_averaging"),
        ({"callbacks": [EMAWeightAveraging()]}, r"EMAWeightAveraging.*model\.weight_averaging"),
        ({"callbacks": [EarlyStopping("val_loss")]}, "monitor='val_loss'.*val/valence/loss"),
        ({"callbacks": [ModelCheckpoint(monitor="ccc")], "enable_checkpointing": True}, "monitor='ccc'"),
    ],
)
def test_unsupported_trainer_setting_raises(options, pattern):
    with pytest.raises(InputError, match=pattern):
        make_trainer(**options).fit(AffectModel(), make_data())


@pytest.mark.parametrize("method", ["test", "predict"])
def test_untrained_model_raises(method):
    with pytest.raises(InputError, match="ckpt_path"):
        getattr(make_trainer(), method)(AffectModel(), make_data())


def test_private_lightning_attributes_exist():
    trainers = [make_trainer(strategy=name, devices=2) for name in ("ddp", "ddp_spawn")]
    assert [is_subprocess_ddp(trainer) for trainer in trainers] == [True, False]
    disable_sigterm_handler(trainers[0])


@pytest.mark.slow
def test_new_model_rereads_manifest_and_uses_assigned_hyperparameters():
    def fit_and_test(model):
        make_trainer(max_epochs=10).fit(model, data)
        return make_trainer().test(model, data)[0]["test/valence/ccc"]

    ROWS.to_csv("manifest.csv", index=False)
    data = make_data("manifest.csv", ["valence"])
    trained, frozen = AffectModel(**SETTINGS), AffectModel(**SETTINGS)
    frozen.learning_rate = 0
    assert fit_and_test(trained) > 0.7 > fit_and_test(frozen) + 0.3
    ROWS.assign(valence=ROWS["valence"].to_numpy()[::-1]).to_csv("manifest.csv", index=False)
    assert fit_and_test(AffectModel(**SETTINGS)) < 0.5
    with pytest.raises(InputError, match=r"valence.*data\.targets.*arousal"):
        make_trainer().fit(trained, make_data(targets=["arousal"]))


def test_parameter_shared_between_folds_raises():
    model = AffectModel()
    model.scale = torch.nn.Parameter(torch.ones(()))
    with pytest.raises(InputError, match="'scale'"):
        make_trainer().fit(model, make_data())
