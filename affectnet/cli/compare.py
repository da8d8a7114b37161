"""The ``compare`` command."""

from argparse import ArgumentParser
from pathlib import Path

from affectnet.errors import InputError
from affectnet.evaluation.run_comparison import compare_runs
from affectnet.io.tables.table import write_table
from affectnet.report.terminal import print_differences


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    parser.add_argument(
        "models",
        nargs="+",
        metavar="RUN[:FEATURES[@LAYER]]",
        help="two or more models, such as runs/a, runs/b:voice+words or runs/c:voice@6; "
        "unspecified features and layers are selected on validation",
    )
    parser.add_argument("--metric", help="the metric to compare; by default the first run's selection metric")
    parser.add_argument("--out", type=Path, help="a new .csv or .parquet file for the table")
    options = parser.parse_args(arguments)
    if len(options.models) < 2:
        raise InputError(f"compare needs at least two runs, subsets or layers, got only {options.models[0]!r}.")
    if options.out and options.out.exists():
        raise InputError(f"--out {options.out} exists. Choose another --out.")

    differences = compare_runs(options.models, options.metric)
    print_differences(differences)
    if options.out:
        write_table(options.out, differences)
