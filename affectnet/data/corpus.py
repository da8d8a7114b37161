"""The in-memory representation of a corpus."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from affectnet.data.targets import Target
from affectnet.features.pipeline.inputs import PipelineInputs
from affectnet.io.cache import digest_json
from affectnet.io.manifest import CORPUS, Manifest
from affectnet.io.normalization import unify_spellings
from affectnet.io.tables.cells import is_formula, is_missing
from affectnet.runs.notes import Note
from affectnet.runs.scopes import ALL_SUBSETS, OTHER_CORPORA

# A domain is a corpus, or a value of another column that gets separate scores.
MAX_DOMAIN_COUNT = 30


@dataclass(frozen=True)
class Corpus:
    """The rows, labels and inputs that a run reads from the user's files.

    Every array has one entry for each manifest row in use. Named corpora are concatenated.

    Attributes:
        manifest: The rows.
        targets: The targets.
        values: By target, the ratings or class indices, with NaN for a missing value.
        raters: By target and rater, that rater's values.
        inputs: The audio, texts and tables that the features read.
        notes: Messages for the user about the rows and labels.
        soft_labels: By target, the class distributions [rows, classes], if the target trains on them.
        votes: By target, the vote counts [rows, classes + 1], if it has any. The last column counts other labels.
        vote_columns: By target, the columns that ``data.votes`` names.
    """

    manifest: Manifest
    targets: tuple[Target, ...]
    values: dict[str, np.ndarray]
    raters: dict[str, dict[str, np.ndarray]]
    inputs: PipelineInputs
    notes: list[Note | str]
    soft_labels: dict[str, np.ndarray] = field(default_factory=dict)
    votes: dict[str, np.ndarray] = field(default_factory=dict)
    vote_columns: dict[str, list[str]] = field(default_factory=dict)

    def get_target_values(self, target: str, soft: bool) -> np.ndarray:
        """Return the values [rows] of ``target`` or, with ``soft``, its soft labels [rows, classes] if it has any."""
        return self.soft_labels.get(target, self.values[target]) if soft else self.values[target]

    def select_labeled_rows(self, rows: np.ndarray, target: str, soft: bool = False) -> np.ndarray:
        """Return the ``rows`` that have a value for ``target`` or, with ``soft``, a soft label."""
        values = self.get_target_values(target, soft)
        return rows[~np.isnan(values[rows] if values.ndim == 1 else values[rows, 0])]

    def compute_fingerprint(self, rows: np.ndarray) -> str:
        """Digest the target values and soft labels of ``rows``."""
        arrays = [*self.values.values(), *self.soft_labels.values()]
        return digest_json([hashlib.sha256(array[rows].tobytes()).hexdigest() for array in arrays])


def find_corpus_column(corpus: Corpus) -> np.ndarray | None:
    """Return each row's value in the manifest column ``corpus``, if that has several values and is not a target."""
    manifest = corpus.manifest
    if not manifest.has_column(CORPUS) or any(target.name.casefold() == CORPUS for target in corpus.targets):
        return None
    cells = manifest.get_strings(CORPUS)
    names = unify_spellings(cells.mask(is_missing(cells), "(empty)"))
    unique_names = set(names)
    if not 1 < len(unique_names) <= MAX_DOMAIN_COUNT:
        return None
    return names.replace({name: f"({name})" for name in unique_names if is_reserved_domain_name(name)}).to_numpy(object)


def is_reserved_domain_name(name: str) -> bool:
    """Return whether result tables reserve ``name``, or would escape it as a spreadsheet formula."""
    return name in {ALL_SUBSETS, OTHER_CORPORA} or is_formula(name)
