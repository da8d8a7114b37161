"""The command-line options that ``predict`` and ``serve`` share."""

from argparse import ArgumentParser

DEFAULT_WHISPER_MODEL = "openai/whisper-small"


def add_predictor_options(parser: ArgumentParser) -> None:
    """Add the options that select the model and its device, and the language of its transcripts."""
    add_argument = parser.add_argument
    add_argument("--ckpt_path", help="a run's model.ckpt, or an export; by default the ready model of seven emotions")
    add_argument("--fold", type=int, help="use only this fold's models; by default all are averaged")
    add_argument(
        "--trust", action="store_true", help="allow the checkpoint to import custom classes and to use its endpoint"
    )
    add_argument("--device", help="the device of the encoders, such as cpu or cuda:1; by default a GPU if available")
    add_argument("--language", help="the language to transcribe; by default the Whisper model's, or else detected")
