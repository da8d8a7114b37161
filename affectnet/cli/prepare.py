"""The ``prepare`` command."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pandas as pd

from affectnet.data.corpora import RECIPES
from affectnet.data.corpora.audformat import prepare_audformat
from affectnet.data.corpora.common import RatedCorpus
from affectnet.data.corpora.meld import prepare_meld, summarize_clip_checks
from affectnet.errors import InputError, format_list, limit_lines
from affectnet.io.tables.cells import escape_formulas
from affectnet.runtime.files import atomic_write


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    options = _create_parser(command, summary).parse_args(arguments)
    _validate_options(options)

    corpus = _run_recipe(options)
    manifest, ratings = corpus if isinstance(corpus, RatedCorpus) else (corpus, None)
    if options.speaker:
        manifest["speaker"] = _extract_speakers(manifest["id"], options.speaker)
    if "audio" in manifest:
        output_directory = options.out.parent.resolve()
        manifest["audio"] = [Path(os.path.relpath(path, output_directory)).as_posix() for path in manifest["audio"]]

    tables_by_path = {options.out: manifest}
    ratings_path = options.out.with_name(f"{options.out.stem}_ratings.csv")
    if ratings is not None:
        tables_by_path[ratings_path] = ratings
    _write_tables(tables_by_path, options.overwrite)

    _print_row_notes(manifest, options.corpus)
    print(f"Wrote {len(manifest)} rows to {options.out}, with the columns {format_list(manifest)}.")
    if ratings is not None:
        print(f"Wrote {len(ratings)} ratings to {ratings_path}. To use them, set data.ratings: {ratings_path}")
    if "audio" not in manifest:
        print("No recordings were found, so only text and table features can be used.")
    if "speaker" not in manifest:
        print(
            "The manifest has no speakers, so results will not be speaker-independent. --speaker reads them from ids."
        )


def _create_parser(command: str, summary: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    add_argument = parser.add_argument
    add_argument("corpus", choices=RECIPES, help="the corpus or layout; folder expects one directory for each class")
    add_argument("source", type=Path, help="the directory of the unpacked corpus")
    add_argument("--out", type=Path, default=Path("manifest.csv"), help="the manifest to write, as CSV")
    add_argument(
        "--speaker", metavar="PATTERN", help=r"a regular expression that captures each id's speaker, as in '/(\w+?)_'"
    )
    add_argument(
        "--no-twins",
        action="store_true",
        help="meld: keep the clips that its authors used, even where only a duplicate matches the annotation",
    )
    add_argument("--tables", nargs="+", metavar="TABLE", help="audformat: read only these tables")
    add_argument("--overwrite", action="store_true", help="replace an existing manifest or ratings table that differs")
    return parser


def _validate_options(options: Namespace) -> None:
    if not options.source.is_dir():
        raise InputError(f"source {options.source} is not a directory. Unpack the corpus, and pass its directory.")
    if options.out.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv, got {options.out}.")
    if options.no_twins and options.corpus != "meld":
        raise InputError(f"--no-twins applies only to meld, got the corpus {options.corpus!r}.")
    if options.tables and options.corpus != "audformat":
        raise InputError(f"--tables applies only to audformat, got the corpus {options.corpus!r}.")


def _run_recipe(options: Namespace) -> pd.DataFrame | RatedCorpus:
    source_directory = options.source.resolve()
    if options.no_twins:
        return prepare_meld(source_directory, use_twins=False)
    if options.tables:
        return prepare_audformat(source_directory, options.tables)
    return RECIPES[options.corpus](source_directory)


def _extract_speakers(ids: pd.Series, pattern: str) -> list[str]:
    """Return the last group that ``pattern`` captures in each id, or the whole match if it has no group."""
    try:
        matches = [re.search(pattern, row_id) for row_id in ids]
    except re.error as error:
        raise InputError(f"--speaker must be a regular expression, got {pattern!r} ({error}).") from error
    unmatched_ids = [row_id for row_id, match in zip(ids, matches, strict=True) if not match]
    if unmatched_ids:
        raise InputError(
            f"--speaker {pattern!r} does not match {len(unmatched_ids)} ids, such as {unmatched_ids[0]!r}."
        )
    return [match[match.lastindex or 0] for match in matches if match]


def _write_tables(tables_by_path: dict[Path, pd.DataFrame], overwrite: bool) -> None:
    """Write each table as CSV. If any existing file differs and ``overwrite`` is false, write none."""
    contents_by_path = {
        path: escape_formulas(table).to_csv(index=False, lineterminator="\n").encode()
        for path, table in tables_by_path.items()
    }
    for path, content in contents_by_path.items():
        if path.is_file() and path.read_bytes() != content and not overwrite:
            raise InputError(f"{path} exists and differs. Choose another --out, or add --overwrite to replace it.")
    for path, content in contents_by_path.items():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)


def _print_row_notes(manifest: pd.DataFrame, corpus_name: str) -> None:
    """Print the rows that the recipe marked as unused, and the results of MELD's clip checks."""
    lines = []
    if "note" in manifest:
        unused_rows = manifest[manifest["note"] != ""]
        lines += limit_lines(f"Marked {row.id} as unused: {row.note}." for row in unused_rows.itertuples())
    if corpus_name == "meld" and "clip_check" in manifest:
        lines += summarize_clip_checks(manifest)
    for line in lines:
        print(line)
