"""Helpers for the tests of splits, leakage checks and their notes."""

import re

import numpy as np

from affectnet.data.splits.splitter import FoldSplitter
from affectnet.errors import raise_for_issues
from affectnet.io.cache import Cache


def create_splitter(data):
    """Return the splitter of ``data``, without resolving its pretrained models."""
    return FoldSplitter(data.load_corpus(), data.settings, Cache(data.cache_dir))


def create_splits(data):
    """Check ``data`` for leakage, and return its splits."""
    splitter = create_splitter(data)
    raise_for_issues(splitter.find_leakage())
    return splitter.create_splits()


def parse_integers(message):
    """Return the integers in a message or a note."""
    return [int(digits) for digits in re.findall(r"\d+", str(message))]


def get_note(splits, code):
    """Return the only note of ``splits`` that has ``code``."""
    (note,) = (note for note in splits.notes if note.code == code)
    return note


def find_split_groups(splits, groups):
    """Return the values of ``groups`` [rows] that any model has in more than one of train, val and test."""
    split_groups = set()
    for fold in splits.folds:
        for repeat in range(len(fold.validation_sets)):
            train, val, test = (
                set(np.asarray(groups)[fold.get_row_indices(split, repeat)]) for split in ("train", "val", "test")
            )
            assert train and val and test
            split_groups |= (train & val) | (train & test) | (val & test)
    return split_groups


def assert_same_partition(splits, first_row, second_row):
    for fold in splits.folds:
        assert all((first_row in rows) == (second_row in rows) for rows in (fold.test, *fold.validation_sets))
