"""The model card of an export. This module collects the facts, and ``model_card.md.jinja`` has the text."""

import html
import re
from dataclasses import dataclass
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import yaml
from huggingface_hub import ModelCardData
from huggingface_hub.repocard import RepoCard

from affectnet.data.spec import EnsembleSpec
from affectnet.derive import Conllu, Demucs, Spacy
from affectnet.evaluation.statistics import read_statistics
from affectnet.features import Columns, Context, FeatureTable, FrameTable, Lexicon, OpenSmile
from affectnet.features.base import NO_LAYER
from affectnet.features.pipeline.config import build_pipeline_config, get_trainable_encoders
from affectnet.features.turns import get_dialogue_features
from affectnet.features.vad.detection import AudioPreprocessingConfig
from affectnet.inference.export.contents import ExportContents, PretrainedModel
from affectnet.inference.export.onnx_plan import OnnxPlan
from affectnet.io.downloads import find_optional_file
from affectnet.io.manifest import CORPUS
from affectnet.io.stock_models import is_stock_model
from affectnet.models.custom_components import NETWORK_KEYS, iter_external_class_paths
from affectnet.models.metrics import METRIC_TITLES
from affectnet.runs.checkpoints import read_export_card
from affectnet.runs.directory import RunDirectory
from affectnet.runs.exports import MODEL_CARD_FILE, PRETRAINED_NAME, VAD_LICENSE_FILE
from affectnet.runs.schemas import AUDIO_PREPROCESSING_KEY
from affectnet.runs.scopes import get_unique_ids, select_overall_scope

# An underscore within a word is not syntax. The last two alternatives would start an autolink.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LICENSE_SECTION = re.compile(r"^## Licen[^\n]*\n(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)


class Markdown(str):
    """A string that the template inserts without escaping."""


def escape_markdown(value: object) -> Markdown:
    """Return ``value`` on one line, with character references in place of HTML and Markdown syntax.

    >>> escape_markdown("<b>very_sad</b> [x](y)")
    '&lt;b&gt;very_sad&lt;/b&gt; &#91;x&#93;(y)'
    """
    if isinstance(value, Markdown):
        return value
    text = html.escape(" ".join(str(value).split()), quote=False)
    return Markdown(_MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", text))


def format_code(value: object) -> Markdown:
    """Return ``value`` as a code span, or as escaped text if it contains syntax."""
    escaped = escape_markdown(value)
    return Markdown(f"`{value}`") if escaped == str(value) else escaped


@dataclass(frozen=True)
class RunSummary:
    """The aggregate results of the run that produced a checkpoint. It identifies no row or speaker.

    Attributes:
        scores: The overall test scores, as rows of ``statistics/result.csv``.
        notes: The remarks that qualify those scores.
        averaged_over: What the scores are means over, such as "2 corpora".
        row_counts: The number of distinct held-out rows, by split.
        class_counts: The number of held-out rows of each class, by class target.
        rating_ranges: The minimum and maximum of the held-out rows, by rating.
    """

    scores: list[dict[str, Any]]
    notes: list[str]
    averaged_over: list[str]
    row_counts: dict[str, int]
    class_counts: dict[str, dict[str, int]]
    rating_ranges: dict[str, tuple[float, float]]


def write_model_card(
    export_directory: Path, contents: ExportContents, source: str | Path | None, onnx_plan: OnnxPlan | None
) -> None:
    """Write the export's README.md, and the licence of the voice activity detector if the ONNX graph contains it.

    Args:
        export_directory: The directory to write to.
        contents: The exported model.
        source: Its checkpoint, whose run directory has the scores, or the export whose card is continued.
        onnx_plan: The structure of the ONNX graph, or None if there is no graph.
    """
    reads_audio = any(_reads_audio(component) for component in contents.components.values())
    uses_vad = reads_audio and contents.description[AUDIO_PREPROCESSING_KEY]["trim_pauses"]
    card_data = ModelCardData(library_name="affectnet", tags=["emotion-recognition"])
    text = _load_template().render(
        card_data=Markdown(card_data.to_yaml()),
        contents=contents,
        spec=contents.spec,
        description=contents.description,
        source_card=Markdown(read_export_card(source).strip()),
        run=read_run_summary(Path(source).expanduser(), contents.spec) if source else None,
        inherited_notices=_read_ready_model_notices() if contents.initial_model == PRETRAINED_NAME else "",
        onnx_plan=onnx_plan,
        reads_audio=reads_audio,
        uses_vad=uses_vad,
        pretrained_models=[_describe_pretrained_model(model) for model in contents.pretrained_models],
        sequence_features=_select_sequence_features(contents),
        fine_tuned_encoders=get_trainable_encoders(contents.features),
        **_describe_components(contents),
    )
    (export_directory / MODEL_CARD_FILE).write_text(text, "utf-8")
    if onnx_plan and uses_vad:
        license_text = distribution("silero-vad").read_text("licenses/LICENSE") or "MIT"
        (export_directory / VAD_LICENSE_FILE).write_text(license_text, "utf-8")


def _load_template() -> jinja2.Template:
    # `finalize` escapes every expression, so that names and labels from the user's data are rendered as text.
    environment = jinja2.Environment(
        finalize=escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"code": format_code, "markdown": Markdown}
    source = files(__package__).joinpath("model_card.md.jinja").read_text("utf-8")
    return environment.from_string(source, globals={"NO_LAYER": NO_LAYER, "METRIC_TITLES": METRIC_TITLES})


def _read_ready_model_notices() -> Markdown:
    """Return the licence section of the ready model's card, without its heading."""
    match = _LICENSE_SECTION.search(read_export_card(None))
    return Markdown(match[1].strip() if match else "")


def _reads_audio(component: Any) -> bool:
    return "audio" in getattr(component, "reads", ())


def _select_sequence_features(contents: ExportContents) -> dict[str, Any]:
    """Return the features whose frames or tokens an end-to-end trunk reads, by name."""
    if not contents.members or contents.is_two_stage:
        return {}
    from affectnet.models.end_to_end.network import select_sequence_features

    shapes = select_sequence_features(contents.spec, contents.features, contents.hyperparameters)
    return {shape.name: contents.features[shape.name] for shape in shapes}


def _describe_components(contents: ExportContents) -> dict[str, Any]:
    """Return the template variables that depend on the classes of the features and steps."""

    def select(component_type: Any) -> dict[str, Any]:
        return {name: item for name, item in contents.components.items() if isinstance(item, component_type)}

    preprocessing = AudioPreprocessingConfig.from_dict(contents.description[AUDIO_PREPROCESSING_KEY])
    serialized_components = contents.serialized_components
    custom_classes = {name: entry["class"] for name, entry in serialized_components.items() if "." in entry["class"]}
    network_classes = [
        path for key in NETWORK_KEYS for path in iter_external_class_paths(contents.hyperparameters[key])
    ]
    class_paths = [*custom_classes.values(), *network_classes]
    return {
        "input_columns": build_pipeline_config(contents.features, contents.steps, preprocessing).input_columns,
        "step_classes": {name: type(step).__name__ for name, step in contents.steps.items()},
        "has_audio_features": any(_reads_audio(feature) for feature in contents.features.values()),
        "column_features": list(select(Columns).values()),
        "file_inputs": [
            name.removeprefix("derive.")
            for name, reader in select(FeatureTable | FrameTable | Conllu).items()
            if reader.path
        ],
        "frame_file_columns": [feature.input for feature in select(FrameTable).values() if feature.input],
        "reads_dialogues": bool(get_dialogue_features(contents.features)),
        "contexts": list(select(Context).values()),
        "opensmile_features": list(select(OpenSmile)),
        "lexicons": list(select(Lexicon)),
        "spacy_pipelines": [step.model for step in select(Spacy).values()],
        "custom_components": list(custom_classes),
        "custom_class_paths": class_paths,
        "needs_trust": bool(class_paths) or any(map(_needs_trust, serialized_components.values())),
    }


def _needs_trust(serialized: dict[str, Any]) -> bool:
    arguments = serialized["arguments"]
    has_unknown_link = serialized.get("linked") and not is_stock_model(arguments["model"], arguments["revision"])
    return bool(serialized["changes"] or has_unknown_link)


def _describe_pretrained_model(model: PretrainedModel) -> dict[str, Any]:
    """Return the origin of ``model``, and the licence that its own model card states."""
    component = model.first_component
    if isinstance(component, Demucs):
        return {"directory": model.directory, "is_demucs": True, "is_local": bool(component.model)}
    card_path = find_optional_file(component.model, component.commit, MODEL_CARD_FILE)
    license_terms = _read_license(card_path) if card_path else ""
    return {
        "directory": model.directory,
        "is_demucs": False,
        "is_local": Path(component.model).is_dir(),
        "is_linked": model.is_linked,
        "name": component.model,
        "commit": str(component.commit)[:10],
        "has_card": card_path is not None,
        "license": license_terms,
        "is_noncommercial": bool(re.search(r"-nc\b", license_terms)),
    }


def _read_license(card_path: Path) -> str:
    """Return the licence entries in the metadata of a model card, or "" if it has none."""
    try:
        text = card_path.read_text("utf-8-sig").lstrip()
        metadata = RepoCard(text).data.to_dict() if text.startswith("---") else {}
    except (ValueError, TypeError, yaml.YAMLError):
        return ""
    licenses = metadata.get("license")
    entries = licenses if isinstance(licenses, list) else [licenses]
    entries = [*entries, metadata.get("license_name"), metadata.get("license_link")]
    return ", ".join(str(entry) for entry in entries if entry)


def read_run_summary(checkpoint_path: Path, spec: EnsembleSpec) -> RunSummary | None:
    """Summarize the run around ``checkpoint_path``, or return None unless that is the fit that wrote the checkpoint."""
    directory = RunDirectory(checkpoint_path.parent)
    try:
        provenance = directory.read_provenance()
        is_checkpoint_of_fit = checkpoint_path == directory.checkpoint_path and provenance["command"] == "fit"
        if not is_checkpoint_of_fit or provenance["split_fingerprint"] != spec.split_fingerprint:
            return None
        predictions = pd.read_parquet(directory.predictions_path)
        scores = select_overall_scope(read_statistics(directory).get("result", pd.DataFrame()))
    except (OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        return None
    expected_models = {(model.target, spec.get_table_keys(model)["features"]) for (model,) in spec.model_groups}
    if set(zip(predictions["target"], predictions["features"], strict=True)) != expected_models:
        return None

    predictions["id"] = get_unique_ids(predictions, CORPUS in predictions)
    distinct_rows = predictions.drop_duplicates(["id", "target"])
    class_counts, rating_ranges = {}, {}
    for target in spec.targets:
        values = distinct_rows.loc[distinct_rows["target"] == target.name, "truth"]
        if target.classes:
            class_counts[target.name] = {label: int((values == label).sum()) for label in target.classes}
        else:
            rating_ranges[target.name] = values.astype(float).min(), values.astype(float).max()

    scores = scores.reindex(columns=["target", "metric", "value", "low", "high", "baseline", "mean_of", "note"])
    distinct_scores = scores.drop_duplicates(["target", "metric"]).astype(object)
    return RunSummary(
        scores=distinct_scores.where(distinct_scores.notna(), None).to_dict("records"),
        notes=[note for note in dict.fromkeys([provenance["speakers"], *scores["note"].dropna()]) if note],
        averaged_over=[scope for scope in scores["mean_of"].dropna().unique() if scope],
        row_counts={str(split): rows["id"].nunique() for split, rows in predictions.groupby("split", observed=True)},
        class_counts=class_counts,
        rating_ranges=rating_ranges,
    )
