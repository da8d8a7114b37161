"""The summary and the methods section state what the run stored, also for runs of earlier releases."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from end_to_end_project import add_speech_encoder, configure_end_to_end
from helpers import ROOT, assign_split

from affectnet.cli import main
from affectnet.report.finished_run import FinishedRun
from affectnet.report.prose import render_methods, render_summary

SINGLE_FEATURE = "--data.features={a: {class_path: Columns, init_args: {names: [a]}}}"
AUDIO_FEATURE = "--data.features={loud: {class_path: custom_components.Loudness}}"
LINEAR_MODEL = [
    "--model.fusion=concatenate",
    "--model.hidden=[]",
    "--model.standardize=[OpenSmile]",
    "--model.weight_decay=0",
]
NOISE_AUGMENTATION = ["--data.on_the_fly=true", "--data.augment.noise=[20, 10]"]


@pytest.fixture
def project(project):
    project.rows = assign_split(project.rows, dev=False)
    project.config["trainer"]["max_epochs"] = 1
    return project


def read_methods(path):
    return " ".join(render_methods(FinishedRun(Path(path))))


def read_summary(path):
    run = FinishedRun(Path(path))
    return render_summary(run, run.targets[0])


def copy_stored_run(relative_path):
    return shutil.copytree(ROOT / "tests" / relative_path, Path("stored"))


def update_provenance(path, **values):
    provenance_path = Path(path, "provenance.yaml")
    provenance_path.write_text(yaml.safe_dump(yaml.safe_load(provenance_path.read_text()) | values))


@pytest.mark.parametrize(
    ("command", "options", "expected", "unexpected"),
    [
        pytest.param(
            "fit",
            [],
            ["weights learned on the validation", "ab and c were rank-normalised", "batches of 16 rows", "AdamW"],
            ["augment", "Class", "accumulated", "scheduled by"],
            id="defaults",
        ),
        pytest.param(
            "fit",
            [SINGLE_FEATURE, "--data.batch_size=500"],
            ["The feature was", "batches of 66 rows"],
            ["averaged", "weights learned"],
            id="single_feature",
        ),
        pytest.param(
            "fit",
            LINEAR_MODEL,
            ["concatenated"],
            ["dropout", "batch norm", "z-scored", "rank-normalised", "decay", "projected"],
            id="linear_model",
        ),
        pytest.param(
            "fit",
            [*NOISE_AUGMENTATION, AUDIO_FEATURE],
            ["For loud", "ratio of 10 to 20 dB", "probability of 0.5", "voice activity detection"],
            ["gain of", "speed"],
            id="augmentation",
            marks=pytest.mark.slow,
        ),
        pytest.param("fit", NOISE_AUGMENTATION, [], ["augment"], id="augmentation_without_audio_features"),
        pytest.param(
            "fit", ["--trainer.max_epochs=-1", "--trainer.max_steps=9"], ["limited to 9 steps."], ["-1"], id="max_steps"
        ),
        pytest.param(
            "fit",
            ["--model.optimizer={class_path: torch.optim.SGD, init_args: {lr: 0.2, momentum: 0.9}}"],
            ["SGD (momentum=0.9), at a learning rate of 0.2"],
            ["Adam", "linearly"],
            id="optimizer",
        ),
        pytest.param(
            "fit",
            ["--model.lr_scheduler={class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 2}}"],
            ["AdamW", "StepLR (step_size=2), which stepped after each epoch"],
            ["linearly"],
            id="lr_scheduler",
        ),
        pytest.param(
            "fit", ["--trainer.accumulate_grad_batches=3"], ["accumulated over 3 batches"], [], id="accumulation"
        ),
        pytest.param(
            "fit",
            ["--trainer.max_epochs=null", "--model.decay_epochs=null", "--model.patience=1"],
            ["limited to 100 epochs", "patience of 1 epoch."],
            ["linearly"],
            id="default_epoch_limit",
        ),
        pytest.param(
            "ablate",
            ["--data.targets=[emotion]"],
            ["Where a model had several", "temperature"],
            ["CCC", "Predicted ratings"],
            id="ablate_classes",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "explain", [], ["least squares"], ["logistic", "penalty", "Adam"], id="explain", marks=pytest.mark.slow
        ),
    ],
)
def test_methods_match_the_config(project, command, options, expected, unexpected):
    project.add_audio()
    main(project.write_arguments(command, "--out", "run", "--report", "false", *options))
    methods = read_methods("run/linear" if command == "explain" else "run")
    assert [phrase for phrase in expected if phrase not in methods] == []
    assert [phrase for phrase in unexpected if phrase in methods] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected", "unexpected"),
    [
        pytest.param(
            [
                "--model.fusion=cross_attention",
                "--model.pooling=attentive",
                "--model.augment=true",
                "--model.lora_rank=4",
            ],
            [
                "top 1 of 2 transformer blocks was fine-tuned with LoRA adapters of rank 4",
                "at a peak learning rate of 0.01",
                "all 2 transformer blocks were",
                "words and voice attended to each other",
                "Attentive statistics pooling",
                "waveforms of voice were augmented anew in each batch, with noise",
                "A second head",
                "scheduled for 2 epochs",
                "clipped to a norm of 1.",
            ],
            ["were frozen", "batch normalisation", "subclass", "Early stopping", "Offline"],
            id="adapters_and_attention",
        ),
        pytest.param(
            [
                "--model.frozen_weight=0",
                "--model.augment=false",
                "--model.pooling=mean",
                "--trainer.max_epochs=1",
                "--optimizer=SGD",
                "--lr_scheduler=ConstantLR",
                "--trainer.gradient_clip_val=0",
            ],
            ["Mean pooling", "vectors of c were z-scored", "SGD", "ConstantLR", "limited to 1 epoch"],
            ["LoRA", "second head", "augment", "ridge", "rose linearly", "Gradients were clipped", "attended"],
            id="single_head",
        ),
    ],
)
def test_methods_match_the_end_to_end_config(project, tiny, options, expected, unexpected):
    add_speech_encoder(configure_end_to_end(project, tiny), tiny, trainable_layers="all")
    project.fit("run", *options)
    methods = read_methods("run")
    assert [phrase for phrase in expected if phrase not in methods] == []
    assert [phrase for phrase in unexpected if phrase in methods] == []


@pytest.mark.slow
def test_validation_curve_of_end_to_end_fit_averages_all_members(project, tiny):
    configure_end_to_end(project, tiny).fit("run", "--data.seeds=2")
    run = FinishedRun(Path("run"))
    (curve,) = run.get_validation_curves(run.targets[0], pd.DataFrame()).values()
    history = pd.DataFrame(torch.load("run/model.ckpt")["validation_history"])
    assert curve.to_dict() == pytest.approx(history.groupby("epoch")["valence ccc"].mean().to_dict())


def test_methods_use_the_stored_settings(project):
    run = project.fit()
    assert "clipped at 3 standard deviations" in read_methods("run")
    update_provenance("run", method_settings=run.provenance["method_settings"] | {"scaled_value_clip": 4.5})
    assert "clipped at 4.5 standard deviations" in read_methods("run")


def test_notes_are_classified_by_code_and_not_by_wording(project):
    project.fit()
    no_leakage_claim = "No model was trained or selected on the labels or ratings of its test rows."
    assert no_leakage_claim in read_methods("run")
    uncoded, leak, skipped = "Skipped nothing. That flatters the figures.", "Aineisto vuotaa.", "Rivi 3 ohitettiin."
    update_provenance("run", notes=[uncoded, leak, skipped], note_codes={"shared_audio": [1], "skipped_row": [2]})
    summary, methods = read_summary("run"), read_methods("run")
    assert leak in summary
    assert uncoded not in summary
    assert uncoded in methods
    assert skipped not in methods
    assert "1 validation issue" in methods
    assert no_leakage_claim not in methods


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0", "0.5.0", "0.6.0"])
def test_summary_of_stored_run_warns_of_shared_audio(release):
    path = copy_stored_run(f"stored/{release}/run")
    assert "Rows that repeat audio of another split or fold: 45." in read_summary(path)
    assert "No model was trained or selected on" not in read_methods(path)


@pytest.mark.parametrize(
    ("note", "is_warning"),
    [
        ("3 of them have the id of a row that it was trained or validated on. That flatters the figures.", True),
        ("data.center removes much of what is to be predicted: the speaker explains 100% of emotion.", True),
        (
            "Each speaker's mean is removed from the features. That reads the inputs of the test rows, but not their "
            "labels.",
            True,
        ),
        ("The checkpoint is from a fit that had not finished, so a finished one may score otherwise.", True),
        ("Skipped manifest.csv, row 3: no speaker.", False),
        ("The manifest's own split: 32 train, 8 dev and 8 test rows.", False),
    ],
)
def test_warnings_are_recognized_in_the_wording_of_format_6(note, is_warning):
    path = copy_stored_run("stored/0.6.0/run")
    update_provenance(path, notes=[note])
    assert FinishedRun(path).warnings == ([note] if is_warning else [])


@pytest.mark.parametrize(
    ("relative_path", "expected", "unexpected"),
    [
        ("stored/0.1.0/run", ["weights learned on the training rows"], ["clipped at", "VAD", "linearly"]),
        ("stored/0.2.0/run", ["weights learned on the validation rows", "clipped at 3 standard"], ["VAD", "linearly"]),
        ("stored/0.3.0/run", ["columns of a were rank-normalised"], ["VAD", "linearly"]),
        ("stored/0.4.0/run", ["pauses to 0.5 s", "Silero VAD.", "−26 dBFS"], ["harmonicity", "linearly"]),
        ("stored/0.5.0/run", ["Silero VAD.", "linearly"], ["harmonicity", "outliers"]),
        ("stored/0.6.0/run", ["harmonicity", "outliers in a"], ["LoRA"]),
        ("stored_runs/0.5.0/probe", ["ridge regression"], ["Adam"]),
        ("stored_runs/0.5.0/corpora", ["87.5% of the training rows", "label smoothing of 0.2"], ["LoRA"]),
        ("stored_runs/0.5.0/fine_tuned", ["rank 16", "first 10%", "0.3 times", "norm of 1."], ["linear probe"]),
    ],
)
def test_methods_of_stored_run_describe_its_release(relative_path, expected, unexpected):
    methods = read_methods(copy_stored_run(relative_path))
    assert [phrase for phrase in expected if phrase not in methods] == []
    assert [phrase for phrase in unexpected if phrase in methods] == []
