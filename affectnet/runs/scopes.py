"""The key columns of a run's stored tables, and the scopes that they define.

A *scope* identifies the rows that a score covers. It has a value for each of the ``SCOPE_COLUMNS`` that the run uses.
The value ``all`` denotes the mean of the scores within the column's values. Their rows are not pooled, because a pooled
score would reward a model for identifying the corpus.

All strings in this module are stored, so they must not change.
"""

from collections.abc import Mapping

import pandas as pd

from affectnet.io.manifest import CORPUS, TEST_SET

# Column names.
TRAINED_ON, HELD_OUT, SETTING = "trained_on", "held_out", "setting"
SCOPE_LEVELS = (CORPUS, TEST_SET)
SCOPE_COLUMNS = (TRAINED_ON, *SCOPE_LEVELS)
# If transfer runs across another column, that column is stored as the corpus, and the real corpus under this name.
SOURCE_CORPUS = "source_corpus"
STRATUM_COLUMNS = (CORPUS, SOURCE_CORPUS, TEST_SET)
DUPLICATE_GROUP = "duplicate_group"

# Column prefixes, followed by a class, a rater's name, and the number of an anonymous rating.
PROBABILITY_PREFIX = "prob_"
RATER_PREFIX = "rater:"
ANONYMOUS_RATING_PREFIX = "rating:"

# The fold of the pooled out-of-fold predictions, or of the ensemble on a fixed test set.
ALL_FOLDS = "all"
# The corpus or test set of a mean over all of them.
ALL_SUBSETS = "all"
# The value of ``trained_on`` for leave-one-corpus-out training.
OTHER_CORPORA = "others"

type Scope = dict[str, str]


def get_unique_ids(table: pd.DataFrame, has_corpora: bool) -> pd.Series:
    """Return the ids of ``table``, prefixed with the corpus if ``has_corpora``, because corpora may share ids."""
    return table[CORPUS] + "/" + table["id"] if has_corpora else table["id"]


def select_overall_scope(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of ``table`` that average over all corpora and test sets."""
    return table[(table.filter(SCOPE_LEVELS) == ALL_SUBSETS).all(axis=1)]


def select_rows(table: pd.DataFrame, column_values: Mapping[str, str]) -> pd.DataFrame:
    """Return the rows of ``table`` that have all ``column_values``. Columns that it lacks are ignored."""
    for column in column_values.keys() & set(table):
        table = table[table[column] == column_values[column]]
    return table


def format_scope(scope: Mapping[str, str]) -> str:
    """Format ``scope`` for a heading. The overall scope gives an empty string.

    >>> [format_scope(scope) for scope in ({"corpus": "all"}, {"trained_on": "others", "corpus": "nemo"})]
    ['', 'nemo, trained on others']
    """
    names = [scope[column] for column in SCOPE_LEVELS if scope.get(column, ALL_SUBSETS) != ALL_SUBSETS]
    if TRAINED_ON in scope:
        names.append(f"trained on {scope[TRAINED_ON]}")
    return ", ".join(names)
