"""The ``serve`` command."""

import logging
import math
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from affectnet.cli.predictor_options import DEFAULT_WHISPER_MODEL, add_predictor_options
from affectnet.errors import InputError
from affectnet.inference.server.limits import Limits
from affectnet.inference.server.sockets import bind_socket, format_url, is_loopback_socket
from affectnet.runtime.extras import require_extra
from affectnet.runtime.process import handle_signal, import_without_gc

if TYPE_CHECKING:
    from affectnet.inference.server.service import PredictionService

log = logging.getLogger(__name__)

LIMIT_OPTIONS = {
    "max_megabytes": (float, "the maximum size of an upload"),
    "max_minutes": (float, "the maximum duration of a recording"),
    "max_requests": (int, "the maximum number of requests that are uploading, queued or running"),
}


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    options = _create_parser(command, summary).parse_args(arguments)
    require_extra("serve", required_by="affectnet serve")
    limits = _parse_limits(options)
    # SIGTERM, like Ctrl+C, is the normal end of this command.
    with (
        bind_socket(options.host, options.port) as listener,
        suppress(KeyboardInterrupt),
        handle_signal(signal.SIGTERM, signal.default_int_handler),
    ):
        log.info("Loading the model.")
        server_class = import_without_gc("affectnet.inference.server.http_server").HttpServer
        server = server_class(_create_service(options), listener, limits)
        if not is_loopback_socket(listener):
            log.warning("--host %s is open to other machines, without authentication or encryption.", options.host)
        print(f"Open {format_url(listener)} in a browser. Press Ctrl+C to stop.", flush=True)
        logging.getLogger("affectnet").setLevel(logging.WARNING)  # Each request would log the notes of a whole run.
        server.serve_offline()


def _create_parser(command: str, summary: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    add_predictor_options(parser)
    add_argument = parser.add_argument
    add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add_argument("--port", type=int, default=8000, help="the port, or 0 for any free one (default: %(default)s)")
    add_argument(
        "--transcribe",
        nargs="?",
        const=DEFAULT_WHISPER_MODEL,
        metavar="MODEL",
        help="load this Whisper model for transcripts; by default %(const)s, if it is already downloaded",
    )
    add_argument(
        "--diarization_model",
        nargs="?",
        const="pyannote/speaker-diarization-community-1",
        metavar="MODEL",
        help="enable speakers=auto with this pyannote pipeline (default: %(const)s)",
    )
    for name, (value_type, help_text) in LIMIT_OPTIONS.items():
        default = getattr(Limits, name)
        add_argument(f"--{name}", type=value_type, default=default, help=f"{help_text} (default: %(default)s)")
    return parser


def _parse_limits(options: Namespace) -> Limits:
    values = {name: getattr(options, name) for name in LIMIT_OPTIONS}
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"--{name} must be positive and finite, got {value}.")
    return Limits(**values)


def _create_service(options: Namespace) -> "PredictionService":
    from affectnet.inference.predictor import Predictor
    from affectnet.inference.server.service import PredictionService
    from affectnet.runs.checkpoints import is_pretrained_source

    sys.path.append(str(Path.cwd()))  # A checkpoint's custom classes may be in the working directory.
    return PredictionService(
        Predictor(options.ckpt_path, options.trust, options.fold, options.device),
        is_ready_model=is_pretrained_source(options.ckpt_path),
        whisper_model=options.transcribe,
        language=options.language,
        diarization_model=options.diarization_model,
    )
