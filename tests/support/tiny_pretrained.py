"""A tiny substitute for the ready model: a linear probe of the same seven classes on a random Whisper encoder."""

import os
from unittest import mock

import pandas as pd
import soundfile
from helpers import Project, make_component

import affectnet

EMOTIONS = ["anger", "disgust", "fear", "happiness", "neutral", "sadness", "surprise"]
PARTITIONS = ["train", "train", "dev", "test"]
CARD = "# The tiny ready model\n\nIt was trained on synthetic speech.\n\n## Licences\n\nCredit the synthesiser.\n"


def save_tiny_pretrained(directory, encoder):
    """Fit on 28 clips of synthetic speech of 1.5 to 2.9 s, and return the directory of the export."""
    from affectnet.inference.export.synthetic_speech import synthesize_speech

    project = Project(directory)
    project.rows = pd.DataFrame(
        {"audio": f"{speaker}-{emotion}.wav", "speaker": f"s{speaker}", "split": partition, "emotion": emotion}
        for speaker, partition in enumerate(PARTITIONS)
        for emotion in EMOTIONS
    )
    for index, name in enumerate(project.rows["audio"]):
        soundfile.write(directory / name, synthesize_speech(1.5 + 0.05 * index, seed=index), 16_000)
    voice = make_component("SpeechEncoder", model=encoder, layer=1)
    project.data |= {"targets": ["emotion"], "features": {"voice": voice}, "cache_dir": str(directory / "cache")}
    project.config["model"] = make_component("LinearProbe", calibrate=False)
    with mock.patch.dict(os.environ):  # A fit stores its seed there.
        export_directory = affectnet.export(project.fit().checkpoint, directory / "export")
    (export_directory / "README.md").write_text(CARD)
    return export_directory
