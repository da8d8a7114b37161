"""Utilities for tests of ``affectnet prepare``, which write a corpus to ``in`` and its manifest to ``out.csv``."""

from pathlib import Path

import pandas as pd
import pytest

from affectnet.cli import main


def write_text_file(path, text=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def create_empty_files(*paths):
    for path in paths:
        write_text_file(path)


def replace_in_file(path, old_text, new_text):
    path.write_text(path.read_text().replace(old_text, new_text, 1))


def read_output(path):
    """Read a manifest or a ratings table as strings, indexed by id."""
    return pd.read_csv(path, dtype=str, keep_default_na=False).set_index("id")


def get_values(table, *columns):
    return table[list(columns)].to_numpy().tolist()


def run_prepare(recipe, corpus_directory="in", *options):
    main(["prepare", recipe, str(corpus_directory), "--out", "out.csv", *options])
    return read_output("out.csv")


def get_prepare_error(capsys, *arguments):
    """Return the error output of a ``run_prepare`` call that must fail without writing a manifest."""
    with pytest.raises(SystemExit):
        run_prepare(*arguments)
    assert not Path("out.csv").exists()
    return capsys.readouterr().err
