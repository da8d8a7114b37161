"""The ``init`` command."""

import shlex
import shutil
from argparse import ArgumentParser
from pathlib import Path

from affectnet.errors import InputError
from affectnet.runtime.files import atomic_write

PACKAGE_DIRECTORY = Path(__file__).parent.parent


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    parser.add_argument("directory", type=Path, metavar="DIR", help="where to create configs/; no file is overwritten")
    output_directory = parser.parse_args(arguments).directory / "configs"

    source_directory = PACKAGE_DIRECTORY / "configs"
    if not source_directory.is_dir():  # A wheel has the configs inside the package, and a checkout beside it.
        source_directory = PACKAGE_DIRECTORY.parent / "configs"
    destination_by_source = {
        source: output_directory / source.relative_to(source_directory)
        for source in sorted(source_directory.rglob("*"))
        if source.is_file()
    }
    modified_paths = [
        str(destination)
        for source, destination in destination_by_source.items()
        if destination.exists() and destination.read_bytes() != source.read_bytes()
    ]
    if modified_paths:
        raise InputError(f"These files differ from the examples: {', '.join(modified_paths)}. Choose another DIR.")

    for source, destination in destination_by_source.items():
        with atomic_write(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
    demo_config = shlex.quote(str(output_directory / "demo.yaml"))
    print(f"Wrote {output_directory}. Try:\n  affectnet fit --config {demo_config}")
