"""Schemas of the dictionaries that are stored in checkpoints, exports and run directories.

These keys are part of the stored formats, and are independent of the names of the classes that read and write them.
A change to a key needs a new format version and a migration in :mod:`affectnet.runs.migrations`.
"""

from collections.abc import Sequence
from typing import Any, Final, Literal, NotRequired, TypedDict

CHECKPOINT_FORMAT = 9
EXPORT_FORMAT = 5
RUN_DIRECTORY_FORMAT = 8

# The keys of StoredDataDescription whose stored spelling differs from the name of their class.
AUDIO_PREPROCESSING_KEY: Final = "hearing"
MANIFEST_OPTIONS_KEY: Final = "conventions"
PIPELINE_KEY: Final = "recipe"


class StoredFeature(TypedDict):
    """One feature's block of the feature matrix: ``depth`` layers of ``width`` values."""

    name: str
    kind: str
    layer: str
    depth: int
    width: int
    fingerprint: str
    columns: Sequence[str]
    is_given: bool
    input_limits: Sequence[Sequence[float]]


class StoredTarget(TypedDict):
    """A target. ``classes`` is empty for a rating."""

    name: str
    classes: Sequence[str]


class StoredFoldSeed(TypedDict):
    """The fold and the seed of one ensemble member."""

    seed: int
    fold: int
    repeat: int


class StoredTwoStageHead(TypedDict):
    """The settings of an ``AffectModel`` that ``EndToEndModel`` lacks, for a member that was migrated from one."""

    concatenates: bool
    is_tapered: bool
    batch_norm: bool
    standardize: list[str] | Literal["all"]
    robust_scaling: bool


class StoredPrior(TypedDict):
    """The frozen source of ``model.init_from``. Its tensors have the prefix ``prior.`` in a member's state.

    ``features`` maps the source's name of each input to the new model's.
    """

    layout: "StoredEnsembleSpec"
    settings: dict[str, Any]
    features: dict[str, str]


class StoredMember(StoredFoldSeed):
    """One network of an ``EndToEndModel``. Its tensors have the prefix ``networks.INDEX.`` in the state dict."""

    two_stage: NotRequired[StoredTwoStageHead]
    prior: NotRequired[StoredPrior]


class StoredModelSpec(TypedDict):
    """The target and the inputs of one model."""

    target: str
    features: Sequence[str]
    layer: int | None
    trained_on: str
    held_out: str
    setting: str


class StoredEnsembleSpec(TypedDict):
    """The structure of an ensemble. The ``seen_*`` keys hold digests of its training data, for leakage checks."""

    features: Sequence[StoredFeature]
    targets: Sequence[StoredTarget]
    draws: Sequence[StoredFoldSeed]
    stacks: Sequence[Sequence[StoredModelSpec]]
    split_fingerprint: str
    training_fingerprint: str
    own_code: str
    guarded: bool
    detects_near_duplicates: bool
    seen_speakers: str
    seen_ids: str
    seen_rows: str
    seen_audio: str
    seen_landmarks: str
    seen_features: str


class StoredMetadata(TypedDict):
    """A checkpoint's ``affectnet`` entry. Only an ``EndToEndModel`` has ``members``, in the order of training."""

    format: int
    version: str
    layout: StoredEnsembleSpec
    own_code: str
    model: str
    members: NotRequired[list[StoredMember]]
    interval_half_widths: dict[str, float]


class StoredAudioPreprocessing(TypedDict):
    """The audio preprocessing that precedes feature extraction."""

    trim_pauses: bool
    normalize_level: bool
    vad: str


class StoredManifestOptions(TypedDict):
    """The config keys that control how a manifest is parsed."""

    columns: dict[str, str | None]
    sheet: str | int | None
    channel: int | str | None
    missing_values: Any
    real_values: Any
    audio_root: str | None
    audio_path: str | None
    speaker_pattern: str | None
    relabel: dict[str, dict[Any, Any]]
    where: dict[str, Any]


class StoredCentering(TypedDict):
    """The training statistics of speaker or corpus normalisation."""

    by: Literal["speaker", "corpus"]
    mean: list[float]
    robust_columns: Sequence[int]


class StoredDataDescription(TypedDict):
    """A checkpoint's ``AffectData`` entry: what inference needs to recompute the features without the config.

    Attributes:
        recipe: The feature extractors and preprocessing steps, as JSON.
        revisions: The commit or digest of each pretrained model, by feature name or ``derive.NAME``.
        manifest: The digest of the training manifest. It is empty in an export.
        conventions: The options of that manifest.
        corpora: The options of each of several training manifests, by digest.
        center: The centring statistics, or None if the features were not centred.
        hearing: The audio preprocessing.
        expects_speech: Whether a clip without speech is rejected.
        clip_seconds: The 5%, 50% and 95% quantiles of the training clips' durations, or empty if they are unknown.
        short_speech_seconds: The 5% quantile of the training clips' speech durations, or 0 if it is unknown.
        full_precision: Whether ``precision: auto`` means float32, as it did in checkpoint format 1.
    """

    recipe: str
    revisions: dict[str, str]
    manifest: str
    conventions: StoredManifestOptions
    corpora: dict[str, StoredManifestOptions]
    center: StoredCentering | None
    hearing: StoredAudioPreprocessing
    expects_speech: bool
    clip_seconds: Sequence[float]
    short_speech_seconds: float
    full_precision: bool


class StoredExportIndex(TypedDict):
    """An export's ``affectnet.json``.

    Attributes:
        format: The export format.
        version: The release that wrote the export.
        files: The relative paths of the ensemble's weights and of the pretrained models' files.
        checkpoint: The checkpoint's metadata, without digests of the training data.
        settings: The model's hyperparameters.
        data: The data description, whose ``recipe`` is an object instead of a JSON string. An entry of it with a
            pretrained model is either ``stored``, in the export, or ``linked``, to a commit on the Hugging Face hub.
    """

    format: int
    version: str
    files: list[str]
    checkpoint: dict[str, Any]
    settings: dict[str, Any]
    data: dict[str, Any]


class StoredProvenance(TypedDict):
    """The keys of ``provenance.yaml`` that every command writes. Commands and backends add keys of their own."""

    format: int
    packages: dict[str, str]
    command: str
    backend: str
    method_settings: dict[str, Any]
    models: dict[str, dict[str, str]]
    notes: list[str]
    note_codes: dict[str, list[int]]
    speakers: str
    classes: dict[str, list[str]]
    word_error_rates: dict[str, Any]
    languages: dict[str, Any]
    outlier_limited: list[str]
    steps: list[str]
    texts: list[str]
    report: bool
    features: dict[str, dict[str, Any]]
    trainable_layers: dict[str, int | str]
    heard: list[str]
    transcribed: list[str]
    augmented: list[str]
    within_speakers: list[str]
    split_fingerprint: str
