"""The torch ``Dataset`` of one split of one fold, for any LightningModule."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from affectnet.data.corpus import Corpus
from affectnet.data.sources import FeatureSource

# The default ``ignore_index`` of torch's cross-entropy loss.
MISSING_CLASS_INDEX = -100


class Batch(NamedTuple):
    """A batch of the default DataLoaders. The items of their datasets have the same fields, without the batch axis.

    Attributes:
        features: By name, float32 tensors [batch, width]. They are not standardised, and a missing value is NaN. The
            layers of a multi-layer feature are concatenated.
        targets: By name, float32 ratings [batch] or int64 class indices [batch]. A missing rating is NaN, and a
            missing class is ``MISSING_CLASS_INDEX``. With ``data.soft_labels``, training batches have class
            probabilities [batch, classes] instead of indices. Prediction batches have no targets.
        row_indices: The indices [batch] into the manifest rows in use, whose ids are ``AffectData.row_ids``.
    """

    features: dict[str, Tensor]
    targets: dict[str, Tensor]
    row_indices: Tensor


class FeatureDataset(Dataset[Batch]):
    """A map-style dataset of the features and targets of some manifest rows.

    Args:
        source: The feature matrix.
        row_indices: The manifest rows of the dataset.
        feature_names: The features to return.
        targets: By name, the target of each manifest row.
        copy_indices: For a training set, the rows [manifest rows, copies] of ``source`` that hold each row's augmented
            copies. Each access then returns a random version of the row, drawn with torch's global generator.
    """

    def __init__(
        self,
        source: FeatureSource,
        row_indices: np.ndarray,
        feature_names: Sequence[str],
        targets: Mapping[str, Tensor],
        copy_indices: np.ndarray | None = None,
    ) -> None:
        self.row_indices = row_indices
        self._source, self._feature_names = source, feature_names
        self._targets, self._copy_indices = targets, copy_indices

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        """Read several items in one call, so that the cache or an on-the-fly encoder processes a whole batch."""
        rows = self.row_indices[indices]
        if self._copy_indices is None:
            matrix = self._source.read_rows(rows)
        else:
            matrix = read_training_rows(self._source, rows, self._copy_indices)
        features = self._source.split_features(matrix)
        return [
            Batch(
                {name: features[name][index] for name in self._feature_names},
                {name: values[row] for name, values in self._targets.items()},
                torch.tensor(row),
            )
            for index, row in enumerate(rows.tolist())
        ]


def read_training_rows(source: FeatureSource, rows: np.ndarray, copy_indices: np.ndarray) -> Tensor:
    """Read the original or a random augmented copy of each of ``rows``, drawn with torch's global generator."""
    versions = np.column_stack([rows, copy_indices[rows]])
    selected_rows = versions[np.arange(len(rows)), torch.randint(versions.shape[1], (len(rows),)).numpy()]
    # The epoch only seeds on-the-fly augmentation. A random value also varies it without a Trainer.
    return source.read_rows(selected_rows, epoch=int(torch.randint(1 << 31, ())))


def encode_targets(corpus: Corpus, soft: bool) -> dict[str, Tensor]:
    """Convert each target of ``corpus`` to the type that torch's losses take. ``soft`` selects soft labels, if any."""
    tensors = {}
    for target in corpus.targets:
        values = torch.tensor(corpus.get_target_values(target.name, soft))
        has_class_indices = bool(target.classes) and values.ndim == 1
        tensors[target.name] = values.nan_to_num(MISSING_CLASS_INDEX).long() if has_class_indices else values.float()
    return tensors
