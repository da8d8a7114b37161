"""Custom losses, metrics, fusion modules and heads, against the built-in ones, scikit-learn and PyTorch."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
import user_parts
from helpers import RunOutput, assign_split, make_component, make_rows, run_train_script, select_rows
from lightning.pytorch.callbacks import LambdaCallback
from pandas.testing import assert_frame_equal
from python_api import fit_with_trainer
from scipy import stats
from sklearn import metrics
from torch import nn

import affectnet
from affectnet import AffectData, AffectModel, InputError, Predictor
from affectnet.cli import main
from affectnet.features import Columns
from affectnet.models import GatedFusion

FEATURES = {"ab": Columns(["a", "b"]), "c": Columns(["c"])}
GATED_FUSION = make_component("affectnet.models.GatedFusion", dropout=0.1)


def run_command(targets="valence", command=affectnet.fit, rows=None, max_epochs=4, features=FEATURES, **settings):
    """Run ``command`` with an ``AffectModel`` that has ``settings``, and return the ``Run``."""
    data = AffectData(make_rows() if rows is None else rows, targets, features, seeds=1, batch_size=16)
    model = AffectModel(**{"projection_width": 16, "learning_rate": 0.01} | settings)
    return command(data, model, trainer={"max_epochs": max_epochs, "accelerator": "cpu"}, report=False)


@pytest.mark.parametrize(
    ("targets", "custom_settings", "built_in_settings"),
    [
        ("valence", {"loss": nn.MSELoss()}, {"loss": "mse"}),
        ("valence", {"loss": "torch.nn.functional.mse_loss"}, {"loss": "mse"}),
        ("valence", {"loss": partial(nn.MSELoss, reduction="none")}, {"loss": "mse"}),
        ("emotion", {"loss": nn.CrossEntropyLoss(torch.ones(3))}, {"class_weights": False}),
        (
            ["valence", "emotion"],
            {"loss": {"ratings": "mse", "classes": nn.CrossEntropyLoss}},
            {"loss": "mse", "class_weights": 0},
        ),
    ],
)
def test_torch_loss_matches_built_in_loss(targets, custom_settings, built_in_settings):
    custom, built_in = run_command(targets, **custom_settings), run_command(targets, **built_in_settings)
    assert_frame_equal(custom.results, built_in.results, atol=1e-3)


@pytest.mark.slow
def test_custom_mean_fusion_matches_built_in_fusion():
    custom = run_command(fusion=user_parts.MeanFusion, decay_epochs=6)
    built_in = run_command(modality_weights=False, decay_epochs=6)
    assert_frame_equal(custom.results, built_in.results, atol=1e-3)


def test_custom_head_matches_standalone_training():
    data = AffectData(make_rows(), ["emotion"], FEATURES, seeds=1, batch_size=16)
    model = AffectModel(fusion="concatenate", head=nn.Linear, class_weights=False, decay_epochs=None, weight_decay=0.5)
    member, heads, recorded_batches = 2, [], []

    def record_head(*_):
        heads.append(copy.deepcopy(model.networks[0].head.member_modules[member]))

    def record_batch(trainer, module, batches, batch_idx):
        inputs = model.networks[0].scaler(batches[0].features)[member]
        recorded_batches.append((inputs, batches[0].targets[member].long()))

    recorder = LambdaCallback(on_train_start=record_head, on_train_end=record_head, on_train_batch_start=record_batch)
    fit_with_trainer(model, data, 3, recorder)
    reference_head, trained_head = heads
    param_groups = [{"params": reference_head.weight}, {"params": reference_head.bias, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(param_groups, lr=5e-3, weight_decay=0.5)
    for inputs, labels in recorded_batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference_head(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(trained_head.state_dict(), reference_head.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("fusion", [GATED_FUSION, "concatenate"], ids=["gated", "concatenate"])
def test_custom_modules_agree_between_ablate_fit_and_predict(fusion):
    rows = assign_split(make_rows())
    settings = {"fusion": fusion, "head": partial(user_parts.UnbatchableHead, width=5), "patience": 2}
    study = run_command(command=affectnet.ablate, rows=rows, max_epochs=12, **settings)
    rng_state = torch.get_rng_state()
    for names in (["ab", "c"], ["c"]):
        run = run_command(rows=rows, max_epochs=12, features={name: FEATURES[name] for name in names}, **settings)
        assert_frame_equal(select_rows(study.predictions, features="+".join(names)), run.predictions, atol=2e-3)
        expected = select_rows(run.predictions, split="test", fold="all")
        predictions = run.predictor.predict(rows).set_index("id")["valence"]
        np.testing.assert_allclose(predictions[expected["id"]], expected["prediction"], atol=1e-4)
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.slow
def test_gated_fusion_selects_informative_feature_per_row():
    rng, rows = np.random.default_rng(0), assign_split(make_rows(1500))
    is_loud, noise = rng.random(1500) < 0.5, rng.normal(size=1500)
    # Only the voice feature indicates which of the two is informative, so no fixed weighting can ignore the noise.
    rows = rows.assign(
        voice=np.where(is_loud, rows["a"], 0), loud=1.0 * is_loud, words=np.where(is_loud, noise, rows["a"])
    )
    features = {"voice": Columns(["voice", "loud"]), "words": Columns(["words"])}

    def compute_test_ccc(fusion):
        run = run_command(rows=rows, max_epochs=15, features=features, fusion=fusion, dropout=0.1)
        return select_rows(run.results, split="test", fold="all", metric="ccc")["value"].item()

    assert compute_test_ccc(GatedFusion) > max(compute_test_ccc("project") + 0.05, 0.85)


@pytest.mark.slow
def test_custom_metric_is_reported_selects_epoch_and_ranks_study():
    run = run_command(
        command=affectnet.ablate,
        rows=assign_split(make_rows()),
        max_epochs=6,
        metrics={"mae": torchmetrics.MeanAbsoluteError(), "r2": metrics.r2_score},
        select_ratings_by="mae",
    )
    reference_metrics = {"mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    for (subset, fold, split), rows in run.predictions.groupby(["features", "fold", "split"]):
        for name, reference_metric in reference_metrics.items():
            value = select_rows(run.results, features=subset, fold=fold, split=split, metric=name)["value"].item()
            assert value == pytest.approx(reference_metric(rows["truth"], rows["prediction"]), abs=1e-4)

    ranking = run.statistics["summary"].query("selects")
    assert (set(ranking["metric"]), ranking["features"].iloc[-1]) == ({"mae"}, "c")
    best_val_scores = run.table("curves").groupby("features")["value"].min()
    np.testing.assert_allclose(best_val_scores[ranking["features"]], ranking["val_mean"], 1e-5)

    baseline = select_rows(run.statistics["result"], metric="mae")["baseline"].item()
    targets = select_rows(run.predictions, split="test", fold="all", features="c")["truth"]
    assert baseline == pytest.approx((targets - targets.median()).abs().mean(), abs=1e-4)
    full_model_score = select_rows(ranking, features="ab+c")["test_all"].item()
    assert run.statistics["shapley"]["value"].sum() == pytest.approx(full_model_score - baseline, abs=1e-4)

    main(["report", str(run.path)])
    main(["compare", f"{run.path}:ab", f"{run.path}:c"])
    assert "test mae" in Path("report.html").read_text()


def test_custom_metric_interval_matches_t_interval_over_speakers():
    rows = make_rows(121).assign(split=lambda rows: np.where(rows["speaker"].astype(int) < 6, "test", "train"))
    run = run_command(rows=rows, metrics={"mae": user_parts.mae})
    test_rows = select_rows(run.predictions, split="test", fold="all").merge(rows[["id", "speaker"]])
    speaker_errors = (test_rows["truth"] - test_rows["prediction"]).abs().groupby(test_rows["speaker"]).mean()
    interval = select_rows(run.statistics["result"], metric="mae")[["low", "high"]].iloc[0].tolist()
    assert interval == pytest.approx(stats.ttest_1samp(speaker_errors, 0).confidence_interval(), 1e-4)


@pytest.mark.slow
def test_components_from_config_support_resume_ddp_and_overrides(project, capsys):
    project.config["trainer"]["accelerator"] = "cpu"
    project.config["model"] |= {
        "fusion": GATED_FUSION,
        "head": make_component("user_parts.UnbatchableHead", width=4),
        "loss": make_component("user_parts.huber", delta=0.5),
        "metrics": {"mae": {"class_path": "user_parts.mae", "higher_is_better": False}},
        "select_ratings_by": "mae",
    }
    project.report = "true"
    run, partial_run = project.fit("single"), project.fit("resumed", "--trainer.max_epochs", 2)
    assert_frame_equal(project.fit("resumed", "--ckpt_path", partial_run.checkpoint).results, run.results)
    run_train_script(*project.write_arguments("fit", "--out", "ddp", "--trainer.devices", 2))
    assert_frame_equal(RunOutput("ddp").results, run.results, atol=1e-4, rtol=1e-4)
    report = Path("single/report.html").read_text()
    for expected_text in ("GatedFusion", "UnbatchableHead output", "huber", "validation mae"):
        assert expected_text in report

    overrides = ["--model.head.init_args.width", 9, "--model.loss", "torch.nn.HuberLoss", "--model.loss.delta=2"]
    checkpoint = project.fit("overridden", *overrides).checkpoint
    model_config = affectnet.Run("overridden").config["model"]
    assert model_config["head"]["init_args"] == {"width": 9}
    assert model_config["loss"] == make_component("torch.nn.HuberLoss", delta=2)
    for load_model in (Predictor, AffectModel.load_from_checkpoint):
        with pytest.raises(InputError, match=r"user_parts.*--trust"):
            load_model(checkpoint)
        load_model(checkpoint, trust=True)
    assert "model.head" in project.get_error(capsys, "--ckpt_path", checkpoint, command="test")


@pytest.mark.slow
def test_resume_after_editing_loss_raises(project, capsys):
    source_path = Path("edited_loss.py")
    source_path.write_text("def loss(outputs, targets): return (outputs - targets).abs().mean()\n")
    project.config["model"]["loss"] = "edited_loss.loss"
    (project.fit().directory / "results.csv").unlink()
    source_path.write_text(source_path.read_text().replace("abs", "square"))
    message = project.get_error(capsys, "--out", "run")
    assert "custom code" in message
    assert "--overwrite" in message


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"head": nn.Linear(16, 1)}, r"model\.head.*instance of Linear"),
        ({"head": nn.Identity}, r"model\.head.*\[rows, 1\].*\[3, 16\]"),
        ({"fusion": nn.Linear}, r"model\.fusion.*\(\[16, 16\]\)"),
        ({"loss": "user_parts.hubre"}, r"user_parts\.hubre"),
        ({"loss": nn.PReLU()}, r"model\.loss.*model\.head"),
        ({"loss": make_component("torch.nn.L1Loss", redution="sum")}, r"torch\.nn\.L1Loss.*init_args.*redution"),
        ({"metrics": {"ccc": user_parts.mae}}, r"model\.metrics.*'ccc'"),
        ({"metrics": {"mae": user_parts.mae}, "select_ratings_by": "mae"}, "'mae'.*higher_is_better"),
        ({"metrics": {"auc": metrics.roc_auc_score}, "targets": "emotion"}, r"model\.metrics\.auc.*'y_score'"),
        ({"metrics": {"nll": metrics.log_loss}, "targets": "emotion"}, r"model\.metrics\.nll.*'y_proba'"),
        ({"metrics": {"auc": torchmetrics.AUROC("multiclass", num_classes=3)}, "targets": "emotion"}, r"metrics\.auc"),
        ({"metrics": {"r2": lambda y, y_pred: metrics.r2_score(y, y_pred)}}, r"metrics\.r2.*convention: sklearn"),
        ({"metrics": {"mae": {"class_path": user_parts.mae, "convention": "keras"}}}, "convention.*'keras'"),
        ({"loss": nn.L1Loss, "targets": ["valence", "emotion"]}, r"model\.loss.*\{ratings: \.\.\., classes: \.\.\.\}"),
    ],
)
def test_invalid_component_raises(settings, pattern):
    with pytest.raises(InputError, match=pattern):
        run_command(**settings)


@pytest.mark.slow
def test_metrics_follow_torch_and_sklearn_conventions():
    regression_metrics = {
        "rho": stats.spearmanr,
        "bias": lambda predictions, targets: (predictions - targets).mean(),
        "mae": {"class_path": lambda y, y_pred: np.mean(np.abs(y - y_pred)), "convention": "sklearn"},
        "r2": {"class_path": lambda y, y_pred: metrics.r2_score(y, y_pred), "convention": "sklearn"},
    }
    macro_f1 = make_component("torchmetrics.F1Score", task="multiclass", num_classes=3, average="macro")
    custom_metrics = {"ratings": regression_metrics, "classes": {"f1": macro_f1}}
    run = run_command(["valence", "emotion"], metrics=custom_metrics, select_classes_by="f1")

    values = select_rows(run.results, split="test", fold="all").set_index("metric")["value"]
    test_rows = select_rows(run.predictions, target="valence", split="test", fold="all")
    targets, predictions = test_rows[["truth", "prediction"]].T.to_numpy(float)
    expected = {
        "rho": stats.spearmanr(predictions, targets)[0],
        "bias": (predictions - targets).mean(),
        "mae": np.abs(predictions - targets).mean(),
        "r2": metrics.r2_score(targets, predictions),
        "f1": values["macro_f1"],
    }
    assert values[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)


def compute_bias(y_true, y_pred):
    return np.mean(y_pred - y_true)


def test_checkpoint_without_metric_convention_loads_and_validates():
    custom_metrics = {"bias": {"class_path": compute_bias, "convention": "sklearn"}}
    run = run_command(max_epochs=1, metrics=custom_metrics)
    path = run.path / "model.ckpt"
    checkpoint = torch.load(path)
    del checkpoint["hyper_parameters"]["metrics"]["bias"]["convention"]
    torch.save(checkpoint, path)

    model = AffectModel.load_from_checkpoint(path, trust=True)
    assert model.hparams["metrics"]["bias"]["convention"] == "sklearn"
    validation_run = run_command(command=partial(affectnet.validate, ckpt_path=path), metrics=custom_metrics)
    actual, expected = (select_rows(result.results, split="val", metric="bias") for result in (validation_run, run))
    assert actual["value"].tolist() == pytest.approx(expected["value"].tolist())
