"""The command line. A command's module is imported only when the command runs, so light commands start quickly."""

import errno
import logging
import os
import sys
from argparse import REMAINDER, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import NoReturn

from affectnet.errors import InputError
from affectnet.runtime.process import (
    SIGINT_EXIT_CODE,
    SIGTERM_EXIT_CODE,
    exit_on_sigterm,
    import_without_gc,
    is_main_process,
    requeue_on_signal,
)
from affectnet.version import __version__

# Each command's module in this package, and its summary. A module defines run_command(command, summary, arguments).
COMMANDS = {
    "init": ("init", "Copy the example configs and the synthetic demo corpus to a directory."),
    "prepare": ("prepare", "Create a manifest from a corpus in its published layout."),
    "check": ("check", "Validate the data, and print class, speaker and duration counts."),
    "extract": ("lightning_cli", "Fill the cache, and export features and derived columns as tables."),
    "fit": ("lightning_cli", "Train all folds, and evaluate each model's best epoch on validation and test rows."),
    "validate": ("lightning_cli", "Evaluate a checkpoint on its validation rows."),
    "test": ("lightning_cli", "Evaluate a checkpoint on its test rows, or on those of another manifest."),
    "ablate": ("lightning_cli", "Train every feature combination, and estimate each feature's contribution."),
    "layers": ("lightning_cli", "Train a probe on every layer of each encoder, and select one on validation."),
    "transfer": ("lightning_cli", "Run a cross-corpus evaluation, including leave-one-corpus-out."),
    "sweep": ("lightning_cli", "Search a grid of config values, select on validation, and estimate each key's effect."),
    "predict": ("predict", "Predict for new recordings or texts, with the ready model or a checkpoint."),
    "serve": ("serve", "Serve a web page and an HTTP endpoint that predict for uploaded recordings."),
    "export": ("export", "Export a model for offline prediction, with a model card and optionally an ONNX graph."),
    "report": ("report", "Write an HTML report on one or more runs, with tables and figures for a paper."),
    "explain": ("lightning_cli", "Fit a linear model and a decision tree on named columns: coefficients and rules."),
    "compare": ("compare", "Run paired significance tests between runs, feature combinations or layers."),
    "cache": ("cache", "List or prune the contents of the cache."),
    "install-trankit": ("install_trankit", "Create the separate Python environment that the Trankit step runs in."),
}
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
PERMISSION_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
RESUME_HINT = "To resume, run the same command with the same --out."


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in ``arguments``, by default ``sys.argv[1:]``.

    Invalid input, an interruption, a full disk and a permission error exit with a message instead of a traceback.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    parsed = _create_parser().parse_args(arguments or ["--help"])
    module_name, summary = COMMANDS[parsed.command]

    os.environ["MPLBACKEND"] = "agg"  # A notebook exports a backend that this environment may lack.
    _configure_logging()
    try:
        with exit_on_sigterm(), requeue_on_signal():
            import_without_gc(f"{__name__}.{module_name}").run_command(parsed.command, summary, parsed.options)
    except InputError as error:
        _exit_with_message(str(error))
    except KeyboardInterrupt:
        _exit_with_message(f"Interrupted. {RESUME_HINT}", SIGINT_EXIT_CODE)
    except SystemExit as system_exit:
        if system_exit.code == SIGTERM_EXIT_CODE:
            _exit_with_message(f"Interrupted by SIGTERM. {RESUME_HINT}", SIGTERM_EXIT_CODE)
        raise
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            _exit_with_message(f"The disk is full ({error}). Free some space, and run the command again.")
        if error.errno in PERMISSION_ERRNOS:
            _exit_with_message(f"A file cannot be accessed ({error}). Change its permissions, or choose another --out.")
        raise


def _create_parser() -> ArgumentParser:
    command_list = "\n".join(f"  {name:<17}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = ArgumentParser(
        prog="affectnet",
        usage="affectnet COMMAND [options]",
        description=f"Speech emotion research: from recordings and ratings to results.\n\ncommands:\n{command_list}",
        epilog="'affectnet COMMAND --help' lists a command's options. --config can be repeated, and later files take\n"
        "precedence. Any config key can also be set as an option: --data.folds 10 --trainer.devices 2.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands above")
    parser.add_argument("options", nargs=REMAINDER, help="the command's options")
    return parser


def _configure_logging() -> None:
    """Log to stderr: everything from the main process, and only warnings from the other ranks."""
    logger = logging.getLogger("affectnet")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)


def _exit_with_message(message: str, exit_code: int = 1) -> NoReturn:
    print(f"\naffectnet: {message}", file=sys.stderr)
    raise SystemExit(exit_code) from None
