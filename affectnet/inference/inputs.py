"""Conversion of the input of ``predict`` to a manifest, and validation of its rows."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import TextIOBase
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from affectnet.data.spec import EnsembleSpec
from affectnet.derive import Conllu
from affectnet.errors import DataError, InputError, ValidationIssue, raise_for_issues, suggest_choice
from affectnet.features import Columns, FeatureTable, FrameTable, Lookup
from affectnet.features.frame_table import get_frame_columns
from affectnet.features.pipeline.config import PipelineConfig
from affectnet.features.pipeline.inputs import InputColumn, PipelineInputs, find_empty_columns, read_inputs
from affectnet.io.audio.clips import read_clips
from affectnet.io.audio.decoding import AudioSource, InMemoryAudio, SampleArray
from affectnet.io.audio.formats import AUDIO_SUFFIXES, list_recordings
from affectnet.io.cache import Cache
from affectnet.io.files import resolve_paths
from affectnet.io.manifest import Manifest, read_manifest
from affectnet.io.manifest_options import ManifestOptions, extract_speakers, parse_template_columns
from affectnet.io.memory_file import InMemoryFile
from affectnet.io.operation import ColumnKind
from affectnet.io.tables.table import TABLE_SUFFIXES, InMemoryTable, Table, TableSource, digest_table

log = logging.getLogger(__name__)

MAX_CHANNELS = 8

type RecordingSource = str | Path | bytes | BinaryIO | np.ndarray
type Source = RecordingSource | Iterable[RecordingSource] | pd.DataFrame | None


@dataclass(frozen=True)
class PredictionInput:
    """The input of one ``predict`` call, with all of its rows.

    Attributes:
        manifest: One row for each input.
        arrays: The in-memory recordings, by the placeholder that stands for them in ``manifest``.
        audio_paths: Each row's path as the caller wrote it, the name of its file object, or "". It is empty for a
            manifest.
    """

    manifest: Manifest
    arrays: Mapping[str, InMemoryAudio] = field(default_factory=dict)
    audio_paths: Sequence[str] = ()


@dataclass(frozen=True)
class ValidatedRows:
    """The rows of a :class:`PredictionInput` after validation.

    Attributes:
        manifest: The valid rows.
        inputs: Their clips, texts and tables. No audio samples are held in memory.
        errors: The error of each invalid row, by row number.
    """

    manifest: Manifest
    inputs: PipelineInputs
    errors: dict[int, str]


class _InputRecording(NamedTuple):
    id: str
    source: AudioSource
    original_path: str


def get_audio_columns(config: PipelineConfig) -> list[str]:
    """Return the manifest columns that the pipeline reads as audio. Only the first one is segmented."""
    return [name for name, kind in config.input_columns.items() if kind == "audio"]


def as_manifest_source(source: Source) -> TableSource | None:
    """Return ``source`` as a table to read if it is a DataFrame or a table file, and otherwise None."""
    if isinstance(source, pd.DataFrame):
        return InMemoryTable.from_frame(source)
    if isinstance(source, str | Path) and Path(source).suffix.lower() in TABLE_SUFFIXES:
        return Path(source).expanduser()
    return None


def read_input_manifest(source: TableSource, columns: Sequence[str], options: ManifestOptions) -> Manifest:
    """Read a manifest for prediction. Its ids need not be unique, and only the split ``unused`` has an effect."""
    manifest = read_manifest(source, columns, [], options)
    issues: list[ValidationIssue] = []
    manifest.require_columns(parse_template_columns(options.audio_path), issues)
    raise_for_issues(issues)
    return manifest


def create_input(
    source: Source,
    texts: str | Sequence[str] | None,
    sample_rate: int | None,
    config: PipelineConfig,
    options: ManifestOptions,
) -> PredictionInput:
    """Build a manifest that has the recordings in ``source`` and ``texts`` under the columns that the model reads."""
    recordings = []
    cells_by_kind: dict[ColumnKind, list[str]] = {}
    if source is not None:
        recordings = _list_input_recordings(source, sample_rate, Path(options.audio_root or "").absolute())
        cells_by_kind["audio"] = [
            str(recording.source) if isinstance(recording.source, Path) else f"memory_{index}"
            for index, recording in enumerate(recordings)
        ]
    if texts is not None:
        cells_by_kind["text"] = [texts] if isinstance(texts, str) else list(texts)
    row_counts = [len(cells) for cells in cells_by_kind.values()]
    if len(set(row_counts)) > 1:
        raise InputError(f"`source` and `texts` must have equal lengths, got {row_counts[0]} and {row_counts[1]}.")
    if not any(row_counts):
        raise InputError("`source` and `texts` are both empty. Pass recordings, texts, or both.")

    ids = [recording.id for recording in recordings] or [str(index) for index in range(row_counts[0])]
    columns = {"id": ids, "split": [""] * len(ids)}
    input_kinds = list(config.input_columns.values())
    for name, kind in config.input_columns.items():
        # A model with two columns of one kind needs a manifest, which says which is which.
        if kind in cells_by_kind and input_kinds.count(kind) == 1:
            columns[name] = cells_by_kind[kind]
    frame = pd.DataFrame(columns, index=range(1, len(ids) + 1), dtype="string")
    if options.speaker_pattern:
        frame["speaker"] = extract_speakers(Table(Path(), frame), options.speaker_pattern)

    sources = zip(cells_by_kind.get("audio", []), (recording.source for recording in recordings), strict=True)
    return PredictionInput(
        Manifest(Path("input"), frame, options=options),
        arrays={cell: audio for cell, audio in sources if not isinstance(audio, Path)},
        audio_paths=[recording.original_path for recording in recordings],
    )


def _list_input_recordings(source: Any, sample_rate: int | None, audio_root: Path) -> list[_InputRecording]:
    is_path = isinstance(source, str | Path)
    if is_path and (directory := audio_root / Path(source).expanduser()).is_dir():
        relative_paths = [path.relative_to(directory) for path in list_recordings(directory)]
        if not relative_paths:
            raise InputError(
                f"{directory} contains no recordings ({', '.join(AUDIO_SUFFIXES)}). Specify another directory."
            )
        return [_InputRecording(path.as_posix(), directory / path, str(source / path)) for path in relative_paths]

    is_sample_array = hasattr(source, "shape") and np.asarray(source).dtype.kind in "fiu"
    recordings = []
    for index, item in enumerate([source] if is_path or is_sample_array or _is_file_content(source) else source):
        if isinstance(item, str | Path):
            recordings.append(_InputRecording(str(item), audio_root / Path(item).expanduser(), str(item)))
        elif _is_file_content(item):
            recordings.append(_read_file_content(item, index))
        else:
            array = _create_sample_array(np.asarray(item), sample_rate, f"array_{index}")
            recordings.append(_InputRecording(str(index), array, ""))
    return recordings


def _is_file_content(source: Any) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def _read_file_content(source: Any, index: int) -> _InputRecording:
    """Read the bytes or the whole file object ``source``. Its id is its ``name`` if it has one, or else ``index``."""
    if isinstance(source, TextIOBase):
        raise InputError(f"A file object in `source` must be binary, got {source!r}. Open it with mode='rb'.")
    if hasattr(source, "seekable") and source.seekable():
        source.seek(0)
    content = bytes(source.read() if hasattr(source, "read") else source)
    name = getattr(source, "name", "")
    name = str(name) if isinstance(name, str | Path) else ""  # An unnamed temporary file has its descriptor.
    return _InputRecording(name or str(index), InMemoryFile(name or f"bytes_{index}", content), name)


def _create_sample_array(samples: np.ndarray, sample_rate: int | None, name: str) -> SampleArray:
    """Validate ``samples``, whose shape is [samples], [samples, channels] or [channels, samples]."""
    has_audio_dtype = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
    has_audio_shape = samples.ndim == 1 or (samples.ndim == 2 and min(samples.shape) <= MAX_CHANNELS)
    if not (has_audio_dtype and has_audio_shape):
        raise InputError(
            f"Each recording in `source` must be one array of float, int16 or int32 samples with at most "
            f"{MAX_CHANNELS} channels, got dtype {samples.dtype} and shape {samples.shape}."
        )
    if not sample_rate or sample_rate < 1:
        raise InputError(f"`sample_rate` must be a positive number of Hz for an array of samples, got {sample_rate}.")
    # These are 16-bit samples that were widened without rescaling.
    if samples.dtype == np.int32 and np.array_equal(samples, samples.astype(np.int16)):
        samples = samples.astype(np.int16)
    samples = np.atleast_2d(samples)
    is_channels_first = len(samples) == min(samples.shape)
    return SampleArray(name, samples.T if is_channels_first else samples, int(sample_rate))


def infer_training_audio_root(
    manifest: Manifest,
    audio_columns: Sequence[str],
    training_path: Path,
    training_digest: str,
    training_options: ManifestOptions,
) -> Manifest:
    """Return ``manifest`` with the training run's audio root, if its rows are a subset of the training manifest's.

    A new recording may have the same name as a training recording, so all shared columns must match.

    Args:
        manifest: The rows of a DataFrame, whose relative paths start from the working directory.
        audio_columns: The columns that hold audio paths.
        training_path: The run's manifest file.
        training_digest: The digest that this file had in training.
        training_options: The options that it was read with.
    """
    training_root = Path(training_options.audio_root or training_path.parent)
    present_audio_columns = [name for name in audio_columns if manifest.has_column(name)]
    cells = [cell for name in present_audio_columns for cell in manifest.get_strings(name) if cell]
    local_paths = resolve_paths(manifest.audio_root.absolute(), cells)
    if local_paths == resolve_paths(training_root.absolute(), cells):
        return manifest
    if not training_path.is_file() or digest_table(training_path) != training_digest:
        return manifest

    training_manifest = read_input_manifest(training_path, audio_columns, training_options)
    # The reader adds a split column to every manifest, and generates ids from the paths or row numbers if needed.
    training_columns = [name for name in training_manifest.frame if name != training_manifest.find_column("split")]
    has_generated_ids = manifest.ids_are_row_numbers or any(
        manifest.get_strings("id").equals(manifest.get_strings(name)) for name in present_audio_columns
    )
    shared_columns = [
        name for name in training_columns if manifest.has_column(name) and not (name == "id" and has_generated_ids)
    ]
    if not _collect_rows(manifest, shared_columns) <= _collect_rows(training_manifest, shared_columns):
        return manifest
    has_all_columns = all(manifest.has_column(name) for name in training_columns)
    if not has_all_columns and any(path.is_file() for path in local_paths):
        return manifest

    log.warning(
        f"These rows are in the run's training manifest, so their recordings are read from {training_root}. If they "
        "are other recordings with the same names, set audio_root."
    )
    return replace(manifest, options=replace(manifest.options, audio_root=str(training_root)))


def _collect_rows(manifest: Manifest, column_names: Sequence[str]) -> set[tuple]:
    """Return the distinct rows of these columns. Numbers are compared by value, since pandas reads 03 as 3."""
    columns = []
    for name in column_names:
        cells = manifest.get_strings(name).astype(object)
        numbers = pd.to_numeric(cells, errors="coerce").astype(float).round(6)
        columns.append(cells.where(numbers.isna(), numbers))
    return set(zip(*columns, strict=True))


def match_model_inputs(
    request: PredictionInput,
    config: PipelineConfig,
    spec: EnsembleSpec,
    files: Mapping[str, str | Path],
    is_training_manifest: bool,
) -> PredictionInput:
    """Adapt the manifest's columns and the table readers of ``config`` to each other, and check for missing inputs.

    Args:
        request: The input of the call.
        config: The pipeline of the call. Its table readers are modified in place.
        spec: The structure of the ensemble.
        files: The file of each ``FeatureTable``, ``FrameTable`` or ``Conllu``, by name.
        is_training_manifest: Whether the input is a manifest that the model was trained on.
    """
    manifest = _align_columns(request.manifest, config, spec)
    _assign_table_files(config, spec, manifest, files, is_training_manifest)
    _require_input_columns(config, manifest)
    return replace(request, manifest=manifest)


def _align_columns(manifest: Manifest, config: PipelineConfig, spec: EnsembleSpec) -> Manifest:
    """Drop the columns that a step writes, and add an empty column for a target that a feature lists."""
    written_columns = [column for name in config.steps if (column := manifest.find_column(name))]
    if written_columns:
        manifest = replace(manifest, frame=manifest.frame.drop(columns=written_columns))
    # A model never reads its own target, so the input may lack the column if that is the only target.
    target_names = {target.name.casefold() for target in spec.targets}
    table_columns = {column for shape in spec.features if shape.is_user_table for column in shape.columns}
    placeholders = {
        column: ""
        for column in table_columns
        if {column.casefold()} == target_names and not manifest.has_column(column)
    }
    return replace(manifest, frame=manifest.frame.assign(**placeholders)) if placeholders else manifest


def _assign_table_files(
    config: PipelineConfig,
    spec: EnsembleSpec,
    manifest: Manifest,
    files: Mapping[str, str | Path],
    is_training_manifest: bool,
) -> None:
    """Point each table reader to its file for these rows.

    The training files are used only for the training manifest, because other rows may have the same ids by chance.
    """
    components = config.steps | config.features
    readers: dict[str, Any] = {
        name: reader
        for name, reader in components.items()
        if isinstance(reader, FeatureTable | FrameTable | Conllu) and reader.path
    }
    for name in files:
        if name not in readers:
            raise InputError(
                f"--file names {name!r}, for which the model reads no file ({suggest_choice(name, readers)})."
            )

    shapes = {shape.name: shape for shape in spec.features}
    for name, feature in config.features.items():
        if isinstance(feature, FrameTable):
            feature.columns = get_frame_columns(shapes[name].columns)
    for name, reader in readers.items():
        columns = list(shapes[name].columns) if isinstance(reader, FeatureTable) else []
        if name in files or (is_training_manifest and reader.path.is_file()):
            reader.path = Path(files.get(name, reader.path))
            if isinstance(reader, FeatureTable):
                reader.columns = columns
                if name in files:
                    reader.sheet = None
        elif columns and all(manifest.has_column(column) for column in columns):
            config.features[name] = Columns(columns)
        else:
            alternative = " Alternatively, add its columns to the manifest." if columns else ""
            raise InputError(
                f"The model was trained with {reader.path.name} as {name!r}. Pass a manifest, and --file {name}=PATH "
                f"with the same schema and an entry for each manifest id.{alternative}"
            )


def _require_input_columns(config: PipelineConfig, manifest: Manifest) -> None:
    hints = {
        "numbers": "Pass a manifest with that column.",
        "files of frames": "Pass a manifest with that column.",
        "audio": "Pass a recording, a directory, or a manifest with that column.",
        "text": "Pass a manifest with that column, or add --transcribe to generate it with Whisper.",
    }
    column_features = [feature for feature in config.features.values() if isinstance(feature, Columns)]
    required_kinds: dict[str, str] = {name: "numbers" for feature in column_features for name in feature.names}
    frame_tables = [feature for feature in config.features.values() if isinstance(feature, FrameTable)]
    required_kinds |= {feature.input: "files of frames" for feature in frame_tables if feature.input}
    required_kinds |= config.input_columns
    messages = [
        f"The model needs {kind} as {name!r}. {hints[kind]}"
        for name, kind in required_kinds.items()
        if not manifest.has_column(name)
    ]
    if messages:
        raise InputError("\n".join(messages))


def read_valid_rows(
    request: PredictionInput,
    config: PipelineConfig,
    spec: EnsembleSpec,
    learned_columns: Mapping[str, set[str]],
    cache: Cache,
) -> ValidatedRows:
    """Read the inputs of all rows, and drop the invalid rows until the rest pass validation.

    Args:
        request: The input of the call.
        config: The pipeline of the call.
        spec: The structure of the ensemble.
        learned_columns: By feature, the table columns that had values in training.
        cache: The cache of the recordings' properties.
    """
    manifest = request.manifest
    errors: dict[int, str] = {}
    while not manifest.frame.empty:
        try:
            inputs = _read_pipeline_inputs(manifest, config, request.arrays, cache)
            raise_for_issues(_find_rows_without_values(manifest, config, spec, inputs))
            raise_for_issues(find_empty_columns(manifest, config, inputs, learned_columns))
        except DataError as error:
            errors |= get_row_errors(error, manifest)
            manifest = manifest.select_rows(~np.isin(manifest.row_numbers, list(errors)))
        else:
            _log_input_notes(inputs, learned_columns)
            return ValidatedRows(manifest, inputs, errors)
    return ValidatedRows(manifest, PipelineInputs({}, {}, []), errors)


def get_row_errors(error: DataError, manifest: Manifest) -> dict[int, str]:
    """Return the messages of ``error`` by row number. Re-raise it unless every issue concerns a row of ``manifest``."""
    row_errors = {}
    for issue in error.problems:
        if issue.row is None or issue.file != manifest.path:
            raise error
        row_errors[issue.row] = issue.message
    if not row_errors:
        raise error
    return row_errors


def _read_pipeline_inputs(
    manifest: Manifest, config: PipelineConfig, arrays: Mapping[str, InMemoryAudio], cache: Cache
) -> PipelineInputs:
    """Read the input columns as training does, except that a recording may be in memory and have any duration."""
    issues: list[ValidationIssue] = []
    audio_columns = get_audio_columns(config)
    manifest.require_columns(audio_columns, issues)
    raise_for_issues(issues)
    other_columns = {name: kind for name, kind in config.input_columns.items() if name not in audio_columns}
    inputs = read_inputs(manifest, replace(config, input_columns=other_columns), cache, issues)
    for name in audio_columns:
        # Only a row with an issue has no clip, and issues are raised below.
        clips: list[Any] = read_clips(manifest, name, cache, issues, math.inf, arrays)
        inputs.columns[name] = InputColumn("audio", clips)
    raise_for_issues(issues)
    return inputs


def _find_rows_without_values(
    manifest: Manifest, config: PipelineConfig, spec: EnsembleSpec, inputs: PipelineInputs
) -> Iterator[ValidationIssue]:
    """Find the rows that lack a whole table feature. Imputing all of it would give a misleading prediction."""
    used_features = {name for (model_spec,) in spec.model_groups for name in model_spec.features}
    for name, table in inputs.tables.items():
        feature = config.features[name]
        allows_missing_rows = isinstance(feature, Lookup) and feature.missing_rows == "fill"
        if name in used_features and not allows_missing_rows:
            for row_index in np.flatnonzero(table.isna().all(axis=1)):
                yield manifest.create_issue(row_index, f"the model needs {name!r}, which has no value", "fill it in.")


def _log_input_notes(inputs: PipelineInputs, learned_columns: Mapping[str, set[str]]) -> None:
    for note in inputs.notes:
        log.info(note)
    for name, table in inputs.tables.items():
        missing_count = int(table.filter(learned_columns.get(name, ())).isna().to_numpy().sum())
        if missing_count:
            log.warning("Feature %r: %d missing values get their training mean.", name, missing_count)
