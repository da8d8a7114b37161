"""Groups of rows that a split must keep in one partition: speakers, recordings, duplicates and dialogues."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from affectnet.data.corpus import Corpus
from affectnet.data.leakage.duplicates import DuplicateIndex
from affectnet.data.leakage.speakers import get_placeholder_mask
from affectnet.io.dialogues import assign_dialogue_ids, get_dialogue_names
from affectnet.io.manifest import DIALOGUE, Manifest

# If dialogues link a larger fraction of a corpus into one group, holding out that group leaves too little to train on.
MAX_LINKED_FRACTION = 0.75
# Speakers are then split until no group exceeds this fraction, which allows at least three folds.
MAX_FRACTION_AFTER_SPLITTING = 0.35
PARTNER_UNIT, DIALOGUE_UNIT = "groups of speakers who share dialogues", "dialogues"

type IndexPairs = Iterable[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Grouping:
    """An assignment of rows to groups.

    Attributes:
        group_indices: The group of each row.
        unit: The plural noun for the groups in messages, such as "speakers".
        is_ordered: Whether the indices follow the order of speaker labels. Other groups are shuffled.
    """

    group_indices: np.ndarray
    unit: str
    is_ordered: bool = False

    @property
    def group_count(self) -> int:
        return int(self.group_indices.max()) + 1

    def get_groups(self, rows: np.ndarray) -> np.ndarray:
        """Return the group label of each of ``rows``, for ``GroupKFold``."""
        if self.is_ordered:
            return self.group_indices[rows]
        # Manifests are often sorted by label. The fixed seed keeps runs with different seeds comparable.
        codes, unique_groups = pd.factorize(self.group_indices[rows])
        return np.random.RandomState(0).permutation(len(unique_groups))[codes]


@dataclass(frozen=True)
class GroupHierarchy:
    """The candidate groupings for test and validation splits, from coarsest to finest.

    A split uses the first grouping that has enough groups.
    """

    test_groupings: list[Grouping]
    validation_groupings: list[Grouping]

    @classmethod
    def from_corpus(cls, corpus: Corpus, duplicates: DuplicateIndex, allow_shared_audio: bool) -> Self:
        """Group the rows by speaker, or else by recording, and merge the groups that share duplicates."""
        manifest, row_count = corpus.manifest, len(corpus.manifest.ids)
        feature_pairs = list(duplicates.find_feature_pairs())
        duplicate_pairs = [*duplicates.find_audio_pairs(), *feature_pairs]
        recording_pairs = duplicates.find_recording_pairs(np.ones(row_count, bool))
        recordings = label_components(row_count, [*duplicate_pairs, *recording_pairs])
        recording_unit = "recordings" if duplicates.intervals else "distinct utterances"
        by_recording = Grouping(recordings, recording_unit if recordings.max() + 1 < row_count else "rows")
        by_segment = Grouping(label_components(row_count, duplicate_pairs), "distinct audio segments")
        by_row = Grouping(np.arange(row_count), "rows")

        if manifest.speakers is None and not manifest.placeholder_speakers:
            coarsest, fallbacks = by_recording, [by_segment, by_row]
        else:
            # Rows labelled "Unknown" form one group, as they may be by one person. Rows of a corpus without speakers
            # are grouped by recording, under a label with a leading space, which no speaker label has.
            pairs = zip(manifest.speaker_labels, recordings, strict=True)
            by_speaker = _group_by_label(np.array([label or f" {recording}" for label, recording in pairs], object))
            # Placeholder speakers keep their order, so a corpus with one clip per person has speaker-grouped folds.
            links = [*duplicate_pairs, *duplicates.find_recording_pairs(get_placeholder_mask(manifest))]
            coarsest = _merge_linked_speakers(by_speaker, links, "audio or features" if feature_pairs else "audio")
            fallbacks = [by_speaker]
            if manifest.speakers is None:
                coarsest, fallbacks = replace(coarsest, unit=by_recording.unit), [replace(by_speaker, unit="rows")]
        if allow_shared_audio:
            return cls([coarsest, *fallbacks], [coarsest, fallbacks[0], by_recording, by_segment, by_row])
        return cls([coarsest], [coarsest, by_recording, by_segment])

    @classmethod
    def from_speaker_column(cls, manifest: Manifest) -> Self:
        """Group the rows by the literal speaker column, for a spec whose ``groups_duplicates`` is false."""
        if manifest.speaker_labels.any():
            labels = manifest.get_strings("speaker").str.normalize("NFKC").str.lower()
            grouping = _group_by_label(labels.to_numpy(object))
        else:
            grouping = Grouping(np.arange(len(manifest.ids)), "rows")
        return cls([grouping], [grouping])


@dataclass(frozen=True, eq=False)
class Dialogues:
    """The dialogue structure of a corpus.

    Attributes:
        dialogue_indices: The dialogue of each row.
        rows_by_corpus: For each manifest file, the indices of the rows that are to be assigned to folds.
    """

    dialogue_indices: np.ndarray
    rows_by_corpus: list[np.ndarray]

    @classmethod
    def from_corpus(cls, corpus: Corpus, partitions: np.ndarray | None = None) -> Self | None:
        """Read the dialogue column, or return None if the corpus has no dialogues.

        Args:
            corpus: The rows.
            partitions: Each row's split or fold in the manifest. Its dev and test rows link no other rows.
        """
        manifest = corpus.manifest
        if not manifest.has_column(DIALOGUE):
            return None
        if partitions is None:
            partitions = np.full(len(manifest.ids), "", object)
        # A text feature may read a column of transcripts that happens to be named "dialogue".
        if DIALOGUE in map(str.casefold, corpus.inputs.columns) and not corpus.inputs.turns:
            return None
        is_assignable = ~np.isin(partitions, ["dev", "test"])
        names = np.where(is_assignable, get_dialogue_names(manifest), "")
        if not names.any():
            return None
        # Named manifests that read the same file share their dialogues.
        paths = np.array([str(manifest.corpus_paths.get(name)) for name in manifest.corpora], object)
        rows_by_corpus = [np.flatnonzero(is_assignable & (paths == path)) for path in pd.unique(paths[is_assignable])]
        return cls(assign_dialogue_ids(names, paths, partitions), rows_by_corpus)

    def merge_groups(self, hierarchy: GroupHierarchy) -> GroupHierarchy:
        """Return ``hierarchy`` with the groups that share a dialogue merged."""
        atomic_groups = hierarchy.validation_groupings[-1].group_indices
        groupings = {*hierarchy.test_groupings, *hierarchy.validation_groupings}
        merged = {grouping: self._merge_grouping(grouping, atomic_groups) for grouping in groupings}
        return GroupHierarchy(
            [merged[grouping] for grouping in hierarchy.test_groupings],
            [merged[grouping] for grouping in hierarchy.validation_groupings],
        )

    def _merge_grouping(self, grouping: Grouping, atomic_groups: np.ndarray) -> Grouping:
        """Merge the groups that share a dialogue. ``atomic_groups`` stay together even if their speaker is split."""
        groups = grouping.group_indices
        linked_groups = self._link_groups(groups, atomic_groups, [])
        if linked_groups.max() == groups.max():
            return grouping
        if not grouping.is_ordered:
            return Grouping(linked_groups, DIALOGUE_UNIT)
        split_speakers: list[int] = []
        for rows in self.rows_by_corpus:
            if _compute_largest_fraction(linked_groups[rows]) > MAX_LINKED_FRACTION:
                split_speakers += self._select_speakers_to_split(groups, atomic_groups, rows)
        if split_speakers:
            return Grouping(self._link_groups(groups, atomic_groups, split_speakers), DIALOGUE_UNIT, is_ordered=True)
        return Grouping(linked_groups, PARTNER_UNIT, is_ordered=True)

    def _select_speakers_to_split(self, speakers: np.ndarray, atomic_groups: np.ndarray, rows: np.ndarray) -> list[int]:
        """Return the fewest speakers that must be split, from those with the most dialogues, such as interviewers."""
        participants = pd.DataFrame({"speaker": speakers[rows], "dialogue": self.dialogue_indices[rows]})
        participants = participants.drop_duplicates()
        dialogue_counts = participants[participants.duplicated("dialogue", keep=False)].groupby("speaker").size()
        candidates = dialogue_counts[dialogue_counts > 1].sort_values(ascending=False, kind="stable").index.tolist()

        def is_sufficient(speaker_count: int) -> bool:
            linked_groups = self._link_groups(speakers, atomic_groups, candidates[:speaker_count])
            return _compute_largest_fraction(linked_groups[rows]) <= MAX_FRACTION_AFTER_SPLITTING

        return candidates[: bisect_left(range(len(candidates)), True, key=is_sufficient)]

    def _link_groups(self, groups: np.ndarray, atomic_groups: np.ndarray, split_groups: list[int]) -> np.ndarray:
        """Return each row's component in the graph of groups and dialogues, in which ``split_groups`` have no edges."""
        # The nodes are the groups, the dialogues and the atomic groups, so the result is independent of the row order.
        dialogue_nodes = self.dialogue_indices + groups.max() + 1
        atomic_nodes = atomic_groups + dialogue_nodes.max() + 1
        has_edge = ~np.isin(groups, split_groups)
        edges = [
            *zip(groups[has_edge].tolist(), dialogue_nodes[has_edge].tolist(), strict=True),
            *zip(atomic_nodes.tolist(), dialogue_nodes.tolist(), strict=True),
        ]
        components = label_components(atomic_nodes.max() + 1, edges)
        return np.unique(components[dialogue_nodes], return_inverse=True)[1]


def group_recordings_without_speaker(corpus: Corpus, duplicates: DuplicateIndex) -> np.ndarray:
    """Return a group index for each row. Rows without a known speaker share it with the rest of their recording."""
    pairs = [*duplicates.find_recording_pairs(corpus.manifest.unknown_speaker_mask), *duplicates.find_feature_pairs()]
    return label_components(len(corpus.manifest.ids), pairs)


def label_components(node_count: int, edges: IndexPairs) -> np.ndarray:
    """Return the connected component of each node of an undirected graph.

    >>> label_components(4, [(3, 1)]).tolist()
    [0, 1, 2, 1]
    """
    endpoints = np.array(list(edges), int).reshape(-1, 2).T
    graph = coo_array((np.ones(endpoints.shape[1]), tuple(endpoints)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def sort_naturally(values: Iterable[str]) -> list[str]:
    """Sort the distinct ``values`` by length and then alphabetically, so that "2" precedes "10"."""
    return sorted(set(values), key=lambda value: (len(value), value))


def _group_by_label(speakers: np.ndarray) -> Grouping:
    indices = {speaker: index for index, speaker in enumerate(sort_naturally(speakers))}
    return Grouping(np.array([indices[speaker] for speaker in speakers]), "speakers", is_ordered=True)


def _merge_linked_speakers(by_speaker: Grouping, row_pairs: IndexPairs, shared_input: str) -> Grouping:
    """Merge the speakers that ``row_pairs`` link. ``shared_input`` names what those rows share, for messages."""
    speakers = by_speaker.group_indices
    components = label_components(
        by_speaker.group_count, ((speakers[row], speakers[other]) for row, other in row_pairs)
    )
    if components.max() + 1 == by_speaker.group_count:
        return by_speaker
    return Grouping(components[speakers], f"groups of speakers linked by shared {shared_input}", is_ordered=True)


def _compute_largest_fraction(groups: np.ndarray) -> float:
    """Return the fraction of the rows that belong to the largest group."""
    return np.bincount(groups).max() / len(groups)
