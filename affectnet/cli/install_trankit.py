"""The ``install-trankit`` command."""

import subprocess
import sys
from argparse import ArgumentParser

from affectnet.errors import InputError
from affectnet.runtime.trankit_environment import (
    PYTHON_VERSIONS,
    REQUIREMENTS,
    get_environment_directory,
    get_interpreter_path,
)


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    directory = get_environment_directory()
    epilog = f"The environment takes about 5 GB in {directory}. Set AFFECTNET_TRANKIT to use another directory."
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary, epilog=epilog)
    parser.add_argument(
        "--python",
        default=PYTHON_VERSIONS,
        help="a Python 3.9 to 3.11 interpreter; by default uv finds an installed one, or else downloads one",
    )
    options = parser.parse_args(arguments)
    interpreter_path = get_interpreter_path(directory)
    try:
        _run_uv("venv", "--no-project", "--allow-existing", "--python", options.python, str(directory))
        _run_uv("pip", "install", "--python", str(interpreter_path), *REQUIREMENTS)
        subprocess.run([interpreter_path, "-I", "-c", "import trankit"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"Trankit's environment could not be created in {directory} ({error}). It needs a connection to PyPI, and "
            "Python 3.9 to 3.11. If none can be downloaded, install one and pass it as --python."
        ) from error
    print(f"Trankit is ready in {directory}.")


def _run_uv(*arguments: str) -> None:
    """Run uv with the system's certificates, and without a cache that would keep a second copy of the packages."""
    subprocess.run([sys.executable, "-m", "uv", "--system-certs", "--no-cache", *arguments], check=True)
