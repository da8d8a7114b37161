"""The location and requirements of the separate virtual environment that Trankit runs in."""

import os
from pathlib import Path

import platformdirs

PYTHON_VERSIONS = ">=3.9,<3.12"  # torch 2.0.1 has wheels for no others.
# Without these pins, the resolver selects Trankit 1.1.1 or dependency versions that Trankit cannot import.
REQUIREMENTS = ["trankit==1.1.2", "torch==2.0.1", "adapters==1.1.1", "transformers==4.48.3", "numpy<2"]


def get_environment_directory() -> Path:
    """Return ``$AFFECTNET_TRANKIT``, or else a directory under the user's data directory."""
    directory = os.environ.get("AFFECTNET_TRANKIT") or platformdirs.user_data_path("affectnet") / "trankit"
    return Path(directory).expanduser().absolute()


def get_interpreter_path(environment_directory: Path) -> Path:
    return environment_directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
