"""Conversion of each stage of a prediction to an ONNX subgraph, by tracing the code that ``Predictor`` runs."""

import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn

from affectnet.errors import InputError
from affectnet.features import TextEncoder
from affectnet.features.pooling import get_traced_length
from affectnet.features.speech_backbones import SpeechBackbone
from affectnet.features.tokenization import TruncatingTokenizer
from affectnet.features.vad.detection import SUBFRAME_SAMPLES, AudioPreprocessingConfig
from affectnet.features.vad.frame_filters import repeat_elements
from affectnet.features.vad.silero import load_silero_vad
from affectnet.inference.export.onnx_plan import AUDIO_INPUT, OnnxPlan
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.models.custom_components import NETWORK_KEYS
from affectnet.models.end_to_end.ensemble import concatenate_members
from affectnet.models.end_to_end.network import EndToEndNetwork, split_embeddings
from affectnet.models.end_to_end.pooling import Frames
from affectnet.models.end_to_end.trunk import PretrainedFrames, Trunk

OPSET = 18
MAX_CAUSE_LENGTH = 400
EXAMPLE_TOKEN_COUNT = 7


class _FunctionModule(nn.Module):
    """A function as a module, which registers the ``modules`` whose weights the function uses."""

    def __init__(self, function: Callable[..., Any], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.function = function
        self.submodules = nn.ModuleList(modules)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def trace_audio_preprocessing(preprocessing: AudioPreprocessingConfig) -> onnx.GraphProto:
    """Trace pause removal and loudness normalisation.

    The graph maps a waveform [samples] to the preprocessed waveform [fewer samples] and a flag for any speech.
    """

    def preprocess(waveform: Tensor) -> tuple[Tensor, Tensor]:
        centered = waveform - waveform.double().mean().float()  # onnxruntime's long sums drift in float32.
        subframe_mask, gain, has_speech = preprocessing.analyze_waveform(centered)
        sample_mask = repeat_elements(subframe_mask, SUBFRAME_SAMPLES)[: waveform.shape[0]]
        return (centered if preprocessing.normalize_level else waveform)[sample_mask] * gain, has_speech

    module = _FunctionModule(preprocess, [load_silero_vad(torch.device("cpu"))])
    return _trace("the voice activity detector", module, torch.randn(SAMPLE_RATE + 1))


def trace_speech_window(feature_name: str, backbone: SpeechBackbone) -> onnx.GraphProto:
    """Trace a speech encoder on one window of a waveform that is split as by ``np.array_split``.

    The graph maps a waveform [samples], a window index and the window count to pooled layers [1, layers, width].
    """

    def pool_window(waveform: Tensor, window_index: Tensor, window_count: Tensor) -> Tensor:
        return backbone.pool_for_tracing(_select_window(waveform, window_index, window_count))

    module = _FunctionModule(pool_window, [backbone.network])
    return _trace(f"the feature {feature_name!r}", module, *_create_example_window())


def _select_window(waveform: Tensor, window_index: Tensor, window_count: Tensor) -> Tensor:
    window_size = get_traced_length(waveform) // window_count
    remainder = get_traced_length(waveform) - window_size * window_count
    start = window_index * window_size + torch.minimum(window_index, remainder)
    stop = (window_index + 1) * window_size + torch.minimum(window_index + 1, remainder)
    return waveform[start:stop]


def _create_example_window() -> list[Tensor]:
    return [torch.randn(SAMPLE_RATE + 1), torch.tensor(0), torch.tensor(1)]


def trace_text_encoder(feature_name: str, encoder: TextEncoder) -> onnx.GraphProto:
    """Trace a text encoder. The graph maps token ids [tokens] to pooled layers [1, layers, width]."""
    module = _FunctionModule(encoder.pool_for_tracing, [encoder.network])
    return _trace(f"the feature {feature_name!r}", module, torch.arange(EXAMPLE_TOKEN_COUNT))


def trace_trunks(plan: OnnxPlan, token_inputs: Sequence[str]) -> onnx.GraphProto:
    """Trace the trunks of an end-to-end model's members. The graph returns their concatenated embeddings [1, width].

    If they read audio, its first inputs are those of ``trace_speech_window``. Then follow the token ids [tokens] of
    each of the graph inputs ``token_inputs``.
    """
    window_arguments = _create_example_window() if plan.window_samples else []
    tokenizers = {
        name: TruncatingTokenizer(feature.model, feature.commit, None, feature.max_tokens)
        for name in plan.sequence_inputs
        if isinstance(feature := plan.features[name], TextEncoder)
    }

    def embed(*arguments: Tensor) -> Tensor:
        inputs = dict(zip(token_inputs, arguments[len(window_arguments) :], strict=True))
        if window_arguments:
            inputs[AUDIO_INPUT] = _select_window(*arguments[: len(window_arguments)])
        sequences = {name: inputs[input_name] for name, input_name in plan.sequence_inputs.items()}
        sequences |= {name: tokenizer.truncate_for_tracing(sequences[name]) for name, tokenizer in tokenizers.items()}
        embeddings = concatenate_members([_embed_unpadded(trunk, sequences) for trunk in _list_trunks(plan)])
        return torch.cat(list(embeddings.values()), dim=1)

    module = _FunctionModule(embed, _list_trunks(plan)).requires_grad_(False)
    example_token_ids = [torch.arange(EXAMPLE_TOKEN_COUNT) for _ in token_inputs]
    subject = f"the trunk of {', '.join(map(repr, plan.sequence_inputs))}"
    return _trace(subject, module, *window_arguments, *example_token_ids)


def _list_trunks(plan: OnnxPlan) -> list[Trunk]:
    return [network.trunk for network in plan.ensemble.networks if isinstance(network, EndToEndNetwork)]


def _embed_unpadded(trunk: Trunk, sequences: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Map one waveform [samples] or text [tokens] for each feature to the embeddings [1, width]."""
    features = []
    for name, module in trunk.encoders_by_name.items():
        frame_encoder = cast(PretrainedFrames, module)
        values = frame_encoder.mix_layers(frame_encoder.encoder.forward_for_tracing(sequences[name]))
        features.append(Frames(values, torch.ones_like(values[..., 0], dtype=torch.bool)))
    return trunk.pool_frames(features)


def export_ensemble(plan: OnnxPlan) -> onnx.GraphProto:
    """Export the ensemble. The graph returns each target's rating or probabilities.

    Its inputs are the feature matrix [1, width] and, for a model with sequences, the output of ``trace_trunks``.

    All shapes are static here, so this uses ``torch.export``. It rejects a custom module that branches on the data,
    where tracing would silently record only one branch.
    """

    trunks = _list_trunks(plan)
    widths = {name: len(trunks) * trunks[0].embedding_widths[name] for name in plan.ensemble.max_lengths}

    def compute_scores(features: Tensor, embeddings: Tensor | None = None) -> tuple[Tensor, ...]:
        scores = plan.ensemble.compute_scores(
            features, {} if embeddings is None else split_embeddings(embeddings, widths)
        )
        return tuple(scores[target.name] for target in plan.spec.targets)

    module = _FunctionModule(compute_scores, plan.ensemble.networks).requires_grad_(False)
    example_features = torch.zeros(1, sum(shape.depth * shape.width for shape in plan.spec.features))
    example_inputs = (example_features, torch.zeros(1, sum(widths.values()))) if widths else (example_features,)
    custom_modules = [
        f"model.{key} ({plan.hyperparameters[key]['class_path']})"
        for key in NETWORK_KEYS
        if isinstance(plan.hyperparameters[key], dict)
    ]
    with _wrap_exporter(" or ".join(custom_modules) or "the ensemble"):
        program: Any = torch.onnx.export(module, example_inputs, opset_version=OPSET, verbose=False)
        return program.model_proto.graph


def _trace(subject: str, module: nn.Module, *example_inputs: Tensor) -> onnx.GraphProto:
    """Trace ``module``, whose inputs are scalars, or vectors of dynamic length.

    The TorchScript exporter supports shapes that depend on the audio's content, which ``torch.export`` does not.
    """
    names = [f"input_{index}" for index in range(len(example_inputs))]
    with tempfile.TemporaryDirectory() as directory, _wrap_exporter(subject):
        path = Path(directory, "subgraph.onnx")  # Weights above 2 GB are written to files beside it.
        torch.onnx.export(
            module,
            example_inputs,
            str(path),
            dynamo=False,
            input_names=names,
            dynamic_axes={name: [0] for name, values in zip(names, example_inputs, strict=True) if values.ndim},
            opset_version=OPSET,
        )
        return onnx.load(path).graph


@contextmanager
def _wrap_exporter(subject: str) -> Iterator[None]:
    """Silence the exporter, and convert its failure to an ``InputError`` that names ``subject``.

    The exporters warn about every size that they read. The finished graph is validated at several lengths instead.
    """
    try:
        with (
            disable_logging(logging.ERROR),
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            torch.no_grad(),
        ):
            yield
    except OSError:
        raise
    except Exception as error:  # The traced code may raise anything.
        cause = error.__cause__ or error
        raise InputError(
            f"An ONNX graph cannot represent {subject}. Export without --onnx, or fit a model without it.\n"
            f"  Cause: {type(cause).__name__}: {format_cause(cause)}"
        ) from error


@contextmanager
def disable_logging(level: int) -> Iterator[None]:
    """Drop all log records of ``level`` and below in this context."""
    previous_level = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(previous_level)


def format_cause(error: BaseException) -> str:
    """Return the start of the message of ``error``, on one line."""
    return " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
