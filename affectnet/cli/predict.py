"""The ``predict`` command."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from affectnet.cli.predictor_options import DEFAULT_WHISPER_MODEL, add_predictor_options
from affectnet.errors import MAX_LINE_LENGTH, InputError, limit_lines, sanitize_message
from affectnet.io.files import resolve_paths
from affectnet.runtime.process import import_without_gc

if TYPE_CHECKING:
    import pandas as pd

# The options that are keyword arguments of Predictor.predict.
PREDICT_OPTIONS = (
    "transcribe",
    "language",
    "whole",
    "window",
    "hop",
    "channel",
    "sheet",
    "audio_root",
    "audio_path",
    "speaker_pattern",
    "speakers",
    "diarization_model",
    "center",
    "timeline",
    "overwrite",
)


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    options = _create_parser(command, summary).parse_args(arguments)
    (options.input,) = resolve_paths(Path(), [str(options.input)])
    _validate_options(options)

    predictor_class = import_without_gc("affectnet.inference.predictor").Predictor
    from affectnet.inference.inputs import as_manifest_source
    from affectnet.inference.output_table import is_input_error

    if options.audio_root and as_manifest_source(options.input) is None:
        raise InputError(f"--audio_root needs a manifest as --input, got {options.input}. Remove --audio_root.")
    sys.path.append(str(Path.cwd()))  # A checkpoint's custom classes may be in the working directory.
    predictor = predictor_class(options.ckpt_path, options.trust, options.fold, options.device, options.cache_dir)
    predictions = predictor.predict(
        options.input,
        files=dict(assignment.split("=", 1) for assignment in options.file),
        **{name: getattr(options, name) for name in PREDICT_OPTIONS},
    )
    _write_predictions(predictions, options.out)
    if options.speakers:
        _report_speakers(predictions, options.summary, sys.stdout if options.out else sys.stderr)

    # A window or utterance with too little speech is a failure only if nothing at all was scored.
    errors = predictions["error"]
    failed_count = sum(map(is_input_error, errors)) if (errors == "").any() else len(errors)
    if failed_count:
        raise InputError(f"{failed_count} of {len(errors)} rows could not be scored. See the column 'error'.")


def _create_parser(command: str, summary: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    add_predictor_options(parser)
    add_argument = parser.add_argument
    add_argument("--input", type=Path, required=True, help="a recording, a directory of recordings, or a manifest")
    add_argument("--out", type=Path, help="a new .csv or .parquet file; by default the table is printed")
    add_argument(
        "--timeline",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="also write timelines as .png, .pdf, .svg, .TextGrid or .vtt; {name} is replaced by the recording's name",
    )
    add_argument("--overwrite", action="store_true", help="replace existing files at --out, --summary and --timeline")
    add_argument("--audio_root", type=Path, help="the base of the manifest's relative paths; by default its directory")
    add_argument("--audio_path", metavar="TEMPLATE", help="as data.audio_path, for a manifest without full paths")
    add_argument("--speaker_pattern", metavar="PATTERN", help="as data.speaker_pattern; it fills the column speaker")
    add_argument(
        "--speakers",
        metavar="{RTTM,channels,auto}",
        help="cut at speaker turns, from an RTTM file or directory, from one speaker per channel, or by pyannote.audio",
    )
    add_argument("--diarization_model", metavar="MODEL", help="the directory or hub name of the pipeline for auto")
    add_argument("--summary", type=Path, metavar="FILE", help="write the speakers' summary as .csv or .parquet")
    add_argument(
        "--center",
        choices=["speaker"],
        help="normalise by each speaker's other utterances, which removes their voice and also any constant mood",
    )
    add_argument(
        "--transcribe",
        nargs="?",
        const=DEFAULT_WHISPER_MODEL,
        metavar="MODEL",
        help="add Whisper transcripts, which are also the model's text input (default: %(const)s)",
    )
    add_argument("--whole", action="store_true", help="do not segment long recordings into utterances")
    add_argument("--window", type=float, help="predict on sliding windows of this many seconds")
    add_argument("--hop", type=float, help="the seconds between window starts; by default --window")
    add_argument("--channel", help="as data.channel; by default the value used in training")
    add_argument("--sheet", help="the workbook sheet that holds the manifest, if several qualify")
    add_argument(
        "--file", action="append", default=[], metavar="NAME=PATH", help="the file of a FeatureTable or Conllu"
    )
    add_argument("--cache_dir", type=Path, help="cache the features and transcripts here; by default none are stored")
    return parser


def _validate_options(options: Namespace) -> None:
    """Check what can be checked before PyTorch is imported."""
    if not options.input.exists():
        raise InputError(f"--input {options.input} does not exist. Pass a recording, a directory or a manifest.")
    if options.summary and not options.speakers:
        raise InputError(f"--summary needs --speakers, got only --summary {options.summary}.")
    if options.summary and options.out and options.summary.resolve() == options.out.resolve():
        raise InputError(f"--summary and --out are both {options.out}. Choose two different files.")
    for option, output_path in {"--out": options.out, "--summary": options.summary}.items():
        if output_path:
            _validate_output_path(option, output_path, options.input, options.overwrite)
    for assignment in options.file:
        if "=" not in assignment:
            raise InputError(f"--file takes NAME=PATH, got {assignment!r}.")
    if options.hop is not None and options.window is None:
        raise InputError(f"--hop needs --window, got only --hop {options.hop}.")


def _validate_output_path(option: str, output_path: Path, input_path: Path, overwrite: bool) -> None:
    """Reject a table's path that cannot be written, before inference produces results that would then be lost."""
    if output_path.suffix.lower() not in {".csv", ".parquet"}:
        raise InputError(f"{option} must end in .csv or .parquet, got {output_path}.")
    if output_path.exists() and output_path.samefile(input_path):
        raise InputError(f"{option} {output_path} is the same file as --input. Choose another {option}.")
    if output_path.exists() and not overwrite:
        raise InputError(f"{output_path} exists. Choose another {option}, or add --overwrite to replace it.")
    parent = next(path for path in output_path.absolute().parents if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"{option} {output_path} cannot be written, as {parent} is not a writable directory.")


def _report_speakers(predictions: "pd.DataFrame", summary_path: Path | None, stream: TextIO) -> None:
    """Print a line for each speaker to ``stream``, and write the whole summary to ``summary_path``."""
    from affectnet.inference.speakers.summary import format_summary, summarize_speakers
    from affectnet.io.tables.table import write_table

    summary = summarize_speakers(predictions)
    if summary_path:
        write_table(summary_path, summary)
    for line in limit_lines(format_summary(summary)):
        print(sanitize_message(line, MAX_LINE_LENGTH), file=stream)


def _write_predictions(predictions: "pd.DataFrame", output_path: Path | None) -> None:
    """Write ``predictions`` to ``output_path``, or as CSV to stdout if that is None."""
    from affectnet.io.tables.cells import escape_formulas, is_formula
    from affectnet.io.tables.table import write_table

    is_parquet = output_path is not None and output_path.suffix.lower() == ".parquet"
    if not is_parquet and predictions["id"].map(is_formula).any():
        print(
            "Ids that a spreadsheet would evaluate as formulas get an apostrophe, except in a .parquet --out.",
            file=sys.stderr,
        )
    if output_path is None:
        escape_formulas(predictions).to_csv(sys.stdout, index=False)
    else:
        write_table(output_path, predictions)
        print(f"Wrote {len(predictions)} rows to {output_path}.")
