"""The ``export`` command."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from affectnet.runtime.process import import_without_gc


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    parser.add_argument("--ckpt_path", help="a run's model.ckpt, or an export; by default the ready model")
    parser.add_argument("--out", type=Path, required=True, help="a new directory for the export")
    parser.add_argument("--onnx", action="store_true", help="add model.onnx, which needs only onnxruntime and NumPy")
    parser.add_argument("--link_models", action="store_true", help="refer to hub models by commit, without copies")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing export in --out")
    parser.add_argument("--trust", action="store_true", help="allow custom classes, and links to any hub model")
    options = parser.parse_args(arguments)

    exporter = import_without_gc("affectnet.inference.export.exporter")
    sys.path.append(str(Path.cwd()))  # A checkpoint's custom classes may be in the working directory.
    directory = exporter.export(
        options.ckpt_path,
        options.out,
        onnx=options.onnx,
        link_models=options.link_models,
        overwrite=options.overwrite,
        trust=options.trust,
    )
    megabytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6
    print(f"Wrote {directory} ({megabytes:,.1f} MB). Review and complete its README.md before you share it.")
