"""The sampling design of the test rows: the clusters that the jackknife deletes, and the strata that scores average."""

import numpy as np
import pandas as pd

from affectnet.data.splits.groups import DIALOGUE_UNIT, MAX_LINKED_FRACTION, PARTNER_UNIT, label_components
from affectnet.evaluation.resampling import UNSTRATIFIED, Stratum
from affectnet.io.manifest import CORPUS, DIALOGUE
from affectnet.runs.scopes import DUPLICATE_GROUP, SOURCE_CORPUS, STRATUM_COLUMNS

CLUSTER, CROSSED_CLUSTER, SPEAKER_INDEX = "cluster", "crossed_cluster", "speaker_index"


def assign_clusters(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the columns ``cluster``, ``crossed_cluster`` and ``speaker_index`` to a table of test rows.

    A cluster is a connected component of the rows that share a speaker, a dialogue or duplicate inputs, and its two
    cluster columns are equal. A component with more than ``MAX_LINKED_FRACTION`` of a corpus is too large to delete.
    Its rows are clustered two-way: by speaker in ``cluster``, and by dialogue in ``crossed_cluster``.
    """
    row_indices = np.arange(len(rows))
    # The recording substitutes for an unknown speaker. The leading space prevents a collision with a speaker's name.
    recordings = " " + pd.Series(rows.get("recording", row_indices), rows.index).astype(str)
    speakers = pd.factorize(rows["speaker"].where(rows["speaker"] != "", recordings), sort=True)[0]
    dialogues = _link_rows(
        np.asarray(rows.get(DIALOGUE, row_indices)), np.asarray(rows.get(DUPLICATE_GROUP, row_indices))
    )
    components = _link_rows(speakers, dialogues)

    table = pd.DataFrame({"speaker": speakers, "dialogue": dialogues, "component": components})
    table[CORPUS] = np.asarray(rows.get(CORPUS, ""))
    fractions = table.groupby(CORPUS)["component"].value_counts(normalize=True)
    is_dominant = np.isin(components, fractions[fractions > MAX_LINKED_FRACTION].index.get_level_values("component"))
    is_nested = (table.groupby("component")[["speaker", "dialogue"]].transform("nunique") == 1).any(axis=1)
    is_crossed = is_dominant & ~is_nested.to_numpy()
    columns = {
        CLUSTER: np.where(is_crossed, len(rows) + speakers, components),
        CROSSED_CLUSTER: np.where(is_crossed, len(rows) + dialogues, components),
        SPEAKER_INDEX: speakers,
    }
    return rows.assign(**columns)


def get_clusters(rows: pd.DataFrame) -> np.ndarray:
    """Return the cluster labels as [rows], or as [rows, 2] if speakers and dialogues are crossed."""
    clusters = rows.filter([CLUSTER, CROSSED_CLUSTER]).to_numpy()
    return clusters[:, 0] if (clusters[:, 0] == clusters[:, -1]).all() else clusters


def get_speaker_unit(rows: pd.DataFrame) -> str:
    """Return the plural noun for the values of ``speaker_index``."""
    is_known = rows["speaker"] != ""
    if is_known.any():
        return "speakers" if is_known.all() else "speakers and recordings without a known speaker"
    return "rows" if rows[SPEAKER_INDEX].is_unique else "recordings"


def get_cluster_units(rows: pd.DataFrame) -> list[str]:
    """Return the plural noun for each clustering of ``get_clusters``."""
    cluster_count = rows[CLUSTER].nunique()
    has_dialogues = DIALOGUE in rows and not rows[DIALOGUE].is_unique
    if get_clusters(rows).ndim > 1:
        return [get_speaker_unit(rows), DIALOGUE_UNIT if has_dialogues else "distinct utterances"]
    if cluster_count == rows[SPEAKER_INDEX].nunique():
        return [get_speaker_unit(rows)]
    if has_dialogues:
        return [DIALOGUE_UNIT if cluster_count == rows[DIALOGUE].nunique() else PARTNER_UNIT]
    return [f"groups of {get_speaker_unit(rows)} linked by duplicates"]


def find_strata(rows: pd.DataFrame) -> tuple[Stratum, ...]:
    """Partition ``rows`` by ``STRATUM_COLUMNS``. Corpora have equal weights, and so do the test sets of one corpus.

    >>> rows = pd.DataFrame({"corpus": ["a", "b", "b", "a"], "test_set": ["", "test1", "test2", ""]})
    >>> [(indices.tolist(), weight) for indices, weight in find_strata(rows)]
    [([0, 3], 0.5), ([1], 0.25), ([2], 0.25)]
    """
    keys = rows.filter(STRATUM_COLUMNS)
    if keys.columns.empty:
        return UNSTRATIFIED
    groups = keys.groupby(keys.columns[0], sort=False).indices.values()
    return tuple(
        Stratum(indices[substratum.rows], substratum.weight / len(groups))
        for indices in groups
        for substratum in find_strata(keys.iloc[indices, 1:])
    )


def format_strata(rows: pd.DataFrame) -> str:
    """Format the numbers of test sets and corpora that a mean over the strata covers, or return "" for one stratum.

    >>> format_strata(pd.DataFrame({"corpus": ["a", "b", "b"]}))
    '2 corpora'
    """
    corpus_count = len(rows.filter([CORPUS, SOURCE_CORPUS]).drop_duplicates()) if CORPUS in rows else 1
    stratum_count = len(find_strata(rows))
    phrases = [f"{stratum_count} test sets"] if stratum_count > corpus_count else []
    if corpus_count > 1:
        phrases.append(f"{corpus_count} corpora")
    return " of ".join(phrases)


def _link_rows(first_labels: np.ndarray, second_labels: np.ndarray) -> np.ndarray:
    """Label the connected components [rows] of the rows that share a value in either array."""
    row_count = len(first_labels)
    first_nodes = np.unique(first_labels, return_inverse=True)[1]
    second_nodes = np.unique(second_labels, return_inverse=True)[1] + row_count
    return label_components(2 * row_count, zip(first_nodes.tolist(), second_nodes.tolist(), strict=True))[first_nodes]
