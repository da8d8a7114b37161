"""The base classes of features, and the description of their output. Features never see splits or labels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from affectnet.errors import ValidationIssue
from affectnet.io.config.configurable import Configurable
from affectnet.io.manifest import Manifest
from affectnet.io.operation import ColumnKind, Operation

Layer = int | Literal["last", "all"]

NO_LAYER = "none"
MAX_QUANTILE_COLUMNS = 256


class Feature(Configurable):
    """An entry of ``data.features``: an ``Extractor``, a ``Tally``, a ``Lookup`` or a ``Context``."""

    @property
    def has_named_columns(self) -> bool:
        return True


class Lookup(Feature, ABC):
    """A feature whose values are read from a table, and are therefore not cached.

    Attributes:
        missing_rows: Whether a row without any value is an error, or is imputed.
    """

    missing_rows: Literal["error", "fill"] = "error"

    @abstractmethod
    def read_values(self, manifest: Manifest, issues: list[ValidationIssue]) -> pd.DataFrame:
        """Return a row for each row of ``manifest``, with NaN for missing values. Append bad cells to ``issues``."""


class Extractor[Input](Feature, Operation, ABC):
    """A feature that computes a vector from each input. Subclass ``AudioExtractor`` or ``TextExtractor``."""

    layer: Layer = "all"

    @abstractmethod
    def extract(self, inputs: Sequence[Input]) -> Sequence[np.ndarray]:
        """Return an array [width] or [layers, width] for each of ``inputs``. NaN marks a missing value."""

    def column_names(self) -> Sequence[str]:
        """Return the names of the vector's dimensions, or nothing if they are unnamed. Called after ``load``."""
        return ()

    @property
    def has_named_columns(self) -> bool:
        return type(self).column_names is not Extractor.column_names


class AudioExtractor(Extractor[np.ndarray]):
    """An extractor whose inputs are float32 mono waveforms at 16 kHz."""

    reads: ClassVar[tuple[ColumnKind, ...]] = ("audio",)
    input = "audio"


class TextExtractor(Extractor[str]):
    """An extractor whose inputs are strings, which may be empty."""

    reads: ClassVar[tuple[ColumnKind, ...]] = ("text",)
    input = "text"


class Tally(Feature, Operation, ABC):
    """A feature of sparse, named measures of an utterance's words, such as counts or frequencies."""

    @abstractmethod
    def compute_measures(self, utterance: Any) -> dict[str, float]:
        """Return the measures of a string or of a ``conllu.SentenceList``. An omitted measure is zero."""

    @abstractmethod
    def select_columns(self, training_measures: set[str]) -> list[str]:
        """Return the feature's columns, given the names of the measures that occur in the training rows."""

    def format_notes(self, totals: pd.Series) -> list[str]:
        """Return notes for the user, given each measure's sum over all rows."""
        return []


@dataclass(frozen=True)
class FeatureShape:
    """The description of one feature's block of ``depth * width`` columns in the feature matrix.

    Attributes:
        name: The feature's key in ``data.features``.
        kind: The ``stored_name`` of its class.
        layer: The selected layer, or ``NO_LAYER``.
        depth: The number of layers.
        width: The number of values in each layer.
        fingerprint: A digest of the settings that determine the meaning of the values.
        columns: The names of the values, if they have any.
        is_user_table: Whether the values come from the user's tables, and so may include a target.
        input_limits: For a ``Context`` that shrinks outliers, the column means and outlier limits of its source.
    """

    name: str
    kind: str
    layer: str
    depth: int
    width: int
    fingerprint: str
    columns: tuple[str, ...] = ()
    is_user_table: bool = False
    input_limits: tuple[tuple[float, ...], ...] = field(default=(), compare=False, repr=False)

    @property
    def has_quantiles(self) -> bool:
        """Whether the quantile transform applies. Measures and counts are often skewed, unlike wide embeddings."""
        return self.width <= MAX_QUANTILE_COLUMNS

    def to_dict(self) -> dict[str, Any]:
        """Serialise to the checkpoint schema."""
        return {
            "name": self.name,
            "kind": self.kind,
            "layer": self.layer,
            "depth": self.depth,
            "width": self.width,
            "fingerprint": self.fingerprint,
            "columns": self.columns,
            "is_given": self.is_user_table,
            "input_limits": self.input_limits,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialise from the checkpoint schema."""
        return cls(
            name=stored["name"],
            kind=stored["kind"],
            layer=stored["layer"],
            depth=stored["depth"],
            width=stored["width"],
            fingerprint=stored["fingerprint"],
            columns=tuple(stored["columns"]),
            is_user_table=stored["is_given"],
            input_limits=tuple(map(tuple, stored["input_limits"])),
        )


@dataclass(frozen=True)
class FeatureValues:
    """A feature whose ``values`` [rows, depth * width] are in memory."""

    shape: FeatureShape
    values: np.ndarray
