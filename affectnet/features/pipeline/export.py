"""The output files of ``affectnet extract``, which FeatureTable, Conllu and other programs can read."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from affectnet.errors import InputError
from affectnet.features.base import FeatureValues
from affectnet.features.pipeline.extraction import Extraction, FeatureSet
from affectnet.features.pipeline.inputs import AudioItem, Column
from affectnet.features.pipeline.pipeline import Pipeline
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.manifest import STANDARD_COLUMNS
from affectnet.io.tables.cells import is_formula
from affectnet.io.tables.table import write_table
from affectnet.runtime.files import atomic_write
from affectnet.runtime.progress import create_progress_bar


class FeatureExporter:
    """A writer for a pipeline's features and derived columns.

    Each feature goes to ``features/NAME.SUFFIX``, and each parse column to ``NAME.conllu``. ``derived.SUFFIX`` has the
    derived texts, and the paths of the derived audio files.

    Args:
        pipeline: The pipeline whose outputs are written.
        output_directory: The directory of the files.
        suffix: The table format, csv or parquet.
    """

    def __init__(self, pipeline: Pipeline, output_directory: Path, suffix: str) -> None:
        self._ids = pipeline.manifest.feature_table_ids
        self._output_directory = output_directory
        self._suffix = suffix
        self._derived_columns = {name: pipeline.columns[name] for name in pipeline.derivations}
        self._feature_paths = {
            name: output_directory / "features" / f"{name}.{suffix}" for name in pipeline.config.features
        }
        self._parse_paths = {
            name: output_directory / f"{name}.conllu"
            for name, column in self._derived_columns.items()
            if column.kind == "parse"
        }
        has_derived_table = len(self._derived_columns) > len(self._parse_paths)
        self._derived_path = output_directory / f"derived.{suffix}" if has_derived_table else None

    @property
    def paths(self) -> list[Path]:
        """The tables and CoNLL-U files that ``write`` creates."""
        paths = [*self._feature_paths.values(), *self._parse_paths.values()]
        return [*paths, self._derived_path] if self._derived_path else paths

    def validate_outputs(self, overwrite: bool) -> None:
        """Raise ``InputError`` if a file exists and ``overwrite`` is false, or if an id is unsafe in a CSV file."""
        for path in self.paths:
            if path.exists() and not overwrite:
                raise InputError(f"{path} exists. Choose another --out, or add --overwrite to replace it.")
        if self._suffix == "csv" and (formula_id := next(filter(is_formula, self._ids), None)):
            raise InputError(f"A spreadsheet would run the id {formula_id!r} as a formula. Use --format parquet.")

    def write(self, features: FeatureSet, device: torch.device) -> list[Path]:
        """Write all files, and return ``paths``."""
        for name, path in self._feature_paths.items():
            self._write_table(path, self._tabulate_feature(features[name], device))
        for name, path in self._parse_paths.items():
            parses = zip(self._ids, self._derived_columns[name].items, strict=True)
            documents = (f"# newdoc id = {row_id}\n{parse or '\n'}" for row_id, parse in parses)
            with atomic_write(path) as temporary_path:
                temporary_path.write_text("".join(documents), "utf-8")
        if self._derived_path:
            cells = {
                name: self._export_column(name, column)
                for name, column in self._derived_columns.items()
                if name not in self._parse_paths
            }
            self._write_table(self._derived_path, pd.DataFrame(cells))
        return self.paths

    def _tabulate_feature(self, feature: Extraction | FeatureValues, device: torch.device) -> pd.DataFrame:
        if isinstance(feature, FeatureValues):
            shape, values = feature.shape, feature.values
        else:
            shape = feature.read_shape(device)
            values = np.empty((len(self._ids), shape.depth * shape.width), np.float32)
            feature.read_into(values, range(len(values)), device)
        # FeatureTable would skip a column with the name of a standard manifest column, such as "text" or "speaker".
        names = [f"{name}_" if name.casefold() in STANDARD_COLUMNS else name for name in shape.columns]
        names = names or [f"x{index}" for index in range(shape.width)]
        if shape.depth > 1:
            names = [f"layer{layer}_{name}" for layer in range(shape.depth) for name in names]
        return pd.DataFrame(values, columns=names, copy=False)

    def _export_column(self, name: str, column: Column) -> list[str]:
        """Return the texts of ``column``, or write its audio files and return their relative paths."""
        cells = []
        with create_progress_bar(f"Writing {name}", len(self._ids), "row", show=column.kind == "audio") as bar:
            for row_id, item in zip(self._ids, column.items, strict=True):
                cells.append(item if isinstance(item, str) else self._write_audio(name, row_id, item))
                bar.update()
        return cells

    def _write_audio(self, column_name: str, row_id: str, item: AudioItem) -> str:
        from scipy.io import wavfile

        stem = re.sub(r"[^\w-]+", "_", row_id)[:50]
        relative_path = f"{column_name}/{stem}-{item.key[:8]}.wav"
        with atomic_write(self._output_directory / relative_path) as temporary_path:
            wavfile.write(temporary_path, SAMPLE_RATE, item.load())
        return relative_path

    def _write_table(self, path: Path, table: pd.DataFrame) -> None:
        write_table(path, pd.concat([pd.Series(self._ids, name="id"), table], axis=1))
