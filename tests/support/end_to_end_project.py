"""A project for the commands of EndToEndModel, with a text encoder that only fine-tuning makes useful."""

import torch
from helpers import RAW_AUDIO, make_component, select_rows

RECORD_MEMBERS = ("--trainer.callbacks+=custom_components.MemberRecorder",)


def configure_end_to_end(project, tiny):
    """Train on two folds. The valence follows the first word, which the mean of frozen tokens hardly shows."""
    project.rows["valence"] = project.rows["a"] + [5 * text.startswith("good") for text in project.rows["text"]]
    project.words = make_component("TextEncoder", model=tiny("bert"), trainable_layers=1, precision="full")
    project.data |= {"features": {"c": make_component("Columns", names=["c"]), "words": project.words}, "folds": 2}
    del project.data["seeds"], project.config["trainer"]["max_epochs"]
    project.config["model"] = make_component("EndToEndModel", epochs=2, encoder_learning_rate=0.01, projection_width=16)
    project.model = project.config["model"]["init_args"]
    return project


def add_speech_encoder(project, tiny, **arguments):
    """Write the recordings, and add the feature ``voice``."""
    project.add_audio()
    project.data["features"]["voice"] = make_component("SpeechEncoder", model=tiny("whisper"), **arguments)
    project.data |= RAW_AUDIO


def get_test_predictions(run, **cells):
    """Return a rating's pooled test predictions by id."""
    rows = select_rows(run.predictions, split="test", **{"fold": "all"} | cells)
    return rows.set_index("id")["prediction"].astype(float)


def load_weights(checkpoint_path, prefix=""):
    """Return the entries of a checkpoint's ``state_dict`` under ``networks.<prefix>``."""
    state_dict = torch.load(checkpoint_path, weights_only=True)["state_dict"]
    return {key: tensor for key, tensor in state_dict.items() if key.startswith(f"networks.{prefix}")}
