"""A small generated corpus, and command lines that run every command on it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import wavfile

from affectnet.inference.export.synthetic_speech import synthesize_speech
from benchmarks.support.harness import format_data_options, make_component
from benchmarks.support.random_inputs import SAMPLE_RATE, generate_inputs

ROW_COUNT, SPEAKER_COUNT = 48, 12


def write_corpus(directory: Path) -> None:
    """Write synthetic speech with random labels and transcripts, in the AudioFolder layout."""
    directory.mkdir()
    random, indices = np.random.default_rng(0), np.arange(ROW_COUNT)
    rows = pd.DataFrame(
        {
            "file_name": [f"{index}.wav" for index in indices],
            "text": generate_inputs("text", ROW_COUNT, directory),
            "speaker": [f"s{index % SPEAKER_COUNT}" for index in indices],
            "site": np.where(indices % 2, "north", "south"),
            "emotion": np.where(indices // SPEAKER_COUNT % 2, "anger", "neutral"),
            "arousal": random.normal(size=ROW_COUNT).round(3),
            "age": random.normal(size=ROW_COUNT).round(3),
        }
    )
    for seed, file_name in enumerate(rows["file_name"]):
        waveform = synthesize_speech(random.uniform(1, 2), seed)
        wavfile.write(directory / file_name, SAMPLE_RATE, (32767 * waveform).astype(np.int16))
    rows.to_csv(directory / "metadata.csv", index=False)


def list_command_lines(
    directory: Path, model_directories: dict[str, Path], device_type: str
) -> dict[str, list[object]]:
    """Return the arguments of each command by a label, in an order in which each finds its inputs.

    Args:
        directory: The directory for all outputs. ``write_corpus`` must have written its subdirectory ``corpus``.
        model_directories: The text encoder ``bert``, and speech encoders under any other names.
        device_type: ``cuda`` or ``cpu``.
    """
    manifest, cache_directory = directory / "manifest.csv", directory / "cache"

    def format_config(trainable_layers: int) -> list[str]:
        features = {
            name: make_component(
                "TextEncoder" if name == "bert" else "SpeechEncoder", model=str(path), trainable_layers=trainable_layers
            )
            for name, path in model_directories.items()
        }
        options = format_data_options(
            manifest=manifest,
            targets=["emotion", "arousal"],
            features=features | {"age": make_component("Columns", names=["age"])},
            folds=2,
            seeds=1,
            cache_dir=cache_directory,
        )
        return [*options, f"--trainer.accelerator={device_type}", "--trainer.devices=1"]

    def list_model_commands(name: str, config: list[str]) -> dict[str, list[object]]:
        def format_output(command: str) -> list[str]:
            return [f"--out={directory / name / command}", "--report=false"]

        checkpoint, export = f"--ckpt_path={directory / name / 'fit/model.ckpt'}", directory / name / "export"
        subsets = f"--study.subsets={json.dumps([list(model_directories)[:1], list(model_directories)])}"
        command_lines: dict[str, list[object]] = {
            "fit": ["fit", *config, *format_output("fit")],
            "validate": ["validate", *config, checkpoint, *format_output("validate")],
            "test": ["test", *config, checkpoint, "--degrade", *format_output("test")],
            "ablate": ["ablate", *config, subsets, *format_output("ablate")],
            "transfer": [
                "transfer",
                *config,
                "--study.across=site",
                "--study.subsets=[bert]",
                *format_output("transfer"),
            ],
            "sweep": ["sweep", *config, "--study.vary={model.dropout: [0.1, 0.2]}", *format_output("sweep")],
            "export": ["export", checkpoint, f"--out={export}"],
        }
        for label, source, device in (
            ("predict", checkpoint, device_type),
            ("predict on CPU", f"--ckpt_path={export}", "cpu"),
        ):
            output = f"--out={get_predictions_path(directory, name, is_reference=label != 'predict')}"
            command_lines[label] = ["predict", source, f"--input={manifest}", f"--device={device}", output]
        return {f"{label}, {name}": arguments for label, arguments in command_lines.items()}

    frozen = [*format_config(trainable_layers=0), "--trainer.max_epochs=2"]
    end_to_end = [*format_config(trainable_layers=1), "--model=EndToEndModel", "--model.epochs=1"]
    end_to_end += ["--model.pooling=attentive", "--model.fusion=cross_attention"]
    fits = [directory / "frozen/fit", directory / "end_to_end/fit"]
    return {
        "init": ["init", directory],
        "prepare": ["prepare", "audiofolder", directory / "corpus", f"--out={manifest}"],
        "check": ["check", *frozen],
        "extract": ["extract", *frozen, f"--out={directory / 'features'}"],
        **list_model_commands("frozen", frozen),
        "layers": ["layers", *frozen, "--model=LinearProbe", f"--out={directory / 'layers'}", "--report=false"],
        "explain": ["explain", *frozen, f"--out={directory / 'explain'}", "--report=false"],
        **list_model_commands("end_to_end", end_to_end),
        "compare": ["compare", *fits],
        "report": ["report", *fits, f"--out={directory / 'report.html'}"],
        "cache": ["cache", f"--cache_dir={cache_directory}"],
    }


def get_predictions_path(directory: Path, model_name: str, is_reference: bool) -> Path:
    """Return the output of ``predict``. The reference is that of the model's export, on the CPU."""
    return directory / model_name / ("reference.csv" if is_reference else "predictions.csv")
