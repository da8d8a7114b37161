"""Assembly of the ONNX graph: audio preprocessing, a loop over each speech encoder's windows, and the ensemble."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from onnx.helper import make_tensor_value_info

from affectnet.data.targets import Target
from affectnet.features.vad.detection import NO_PREPROCESSING
from affectnet.inference.export import onnx_tracing
from affectnet.inference.export.onnx_plan import AUDIO_INPUT, EncoderPass, OnnxPlan
from affectnet.inference.short_clips import PROBABILITY_EXPONENT, ShortClipRule
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.runs.exports import ONNX_WEIGHTS_FILE
from affectnet.version import __version__

# The IR version that opset 18 was released with, so that older runtimes can load the file.
IR_VERSION = 8
# A protobuf file is limited to 2 GB, so larger weights are stored as external data.
MAX_EMBEDDED_WEIGHT_BYTES = 1_900_000_000


class GraphBuilder:
    """A list of ONNX nodes under construction. Its methods take and return the names of tensors.

    Args:
        parent: For a loop body, the enclosing graph, whose initializers and name counter it shares.
    """

    def __init__(self, parent: "GraphBuilder | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        # By dtype, shape and content digest, so that equal weights are stored once.
        self.initializers: dict[tuple, TensorProto] = parent.initializers if parent else {}
        self._counter: Iterator[int] = parent._counter if parent else itertools.count()

    def create_name(self) -> str:
        return f"/{next(self._counter)}"

    def add_node(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node with one output, and return the name of that output."""
        output = output or self.create_name()
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(self, value: Any) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def add_subgraph(self, subgraph: onnx.GraphProto, *inputs: str) -> list[str]:
        """Inline ``subgraph`` with these ``inputs``, and return the names of its outputs. It is renamed in place."""
        compose.add_prefix_graph(subgraph, f"{self.create_name()}/", inplace=True)
        for subgraph_input, source in zip(subgraph.input, inputs, strict=True):
            self.add_node("Identity", source, output=subgraph_input.name)
        for initializer in subgraph.initializer:
            digest = hashlib.sha256(numpy_helper.to_array(initializer).tobytes()).digest()
            shared = self.initializers.setdefault((initializer.data_type, tuple(initializer.dims), digest), initializer)
            if shared is not initializer:
                self.add_node("Identity", shared.name, output=initializer.name)
        for node in subgraph.node:
            # These fields contain stack traces with local paths.
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
        self.nodes += subgraph.node
        return [output.name for output in subgraph.output]


def write_graph(plan: OnnxPlan, path: Path) -> None:
    """Build the graph that computes ``Predictor``'s ratings and class probabilities for one row, and save it."""
    graph = GraphBuilder()
    input_names = list(dict.fromkeys(encoder_pass.input_name for encoder_pass in plan.passes))
    inputs = {name: graph.add_node("Squeeze", name, graph.add_constant([0])) for name in input_names}
    has_speech = None
    if AUDIO_INPUT in inputs and plan.audio_preprocessing != NO_PREPROCESSING:
        preprocessing = onnx_tracing.trace_audio_preprocessing(plan.audio_preprocessing)
        inputs[AUDIO_INPUT], has_speech = graph.add_subgraph(preprocessing, inputs[AUDIO_INPUT])

    blocks: dict[str, str] = {}
    for encoder_pass in plan.passes:
        if encoder_pass.features.keys() & plan.ensemble.pooled_names:
            blocks |= _add_encoder_pass(graph, encoder_pass, inputs[encoder_pass.input_name])
    for shape in plan.spec.features:
        if shape.name not in blocks:
            blocks[shape.name] = graph.add_constant(np.zeros((1, shape.depth * shape.width), np.float32))
    feature_matrix = graph.add_node("Concat", *(blocks[shape.name] for shape in plan.spec.features), axis=1)
    embeddings = [_add_trunks(graph, plan, inputs)] if plan.sequence_inputs else []
    target_scores = graph.add_subgraph(onnx_tracing.export_ensemble(plan), feature_matrix, *embeddings)

    for target, ensemble_scores in zip(plan.spec.targets, target_scores, strict=True):
        scores = ensemble_scores
        if AUDIO_INPUT in inputs and plan.short_clip_rule.short_speech_seconds:
            scores = _add_short_clip_rule(graph, plan.short_clip_rule, target, inputs[AUDIO_INPUT], scores)
        if has_speech and plan.expects_speech:
            scores = graph.add_node("Where", has_speech, scores, graph.add_constant(np.float32("nan")))
        graph.add_node("Identity", scores, output=target.name)
    _save_model(graph, input_names, plan.spec.targets, path)


def _add_encoder_pass(graph: GraphBuilder, encoder_pass: EncoderPass, encoder_input: str) -> dict[str, str]:
    """Add the encoder, and return each of its features' block [1, depth * width] of the feature matrix."""
    first_name, encoder = next(iter(encoder_pass.features.items()))
    encoder.load(torch.device("cpu"))
    if encoder_pass.reads_audio:
        window_encoder = onnx_tracing.trace_speech_window(first_name, encoder.backbone)
        all_layers = _add_window_loop(graph, window_encoder, encoder.backbone.max_samples, encoder_input)
    else:
        (all_layers,) = graph.add_subgraph(onnx_tracing.trace_text_encoder(first_name, encoder), encoder_input)
    encoder.unload()

    blocks = {}
    for name, feature in encoder_pass.features.items():
        layers = all_layers
        if feature.layer != "all":
            layer_index = -1 if feature.layer == "last" else feature.layer
            layers = graph.add_node("Gather", all_layers, graph.add_constant(layer_index), axis=1)
        blocks[name] = graph.add_node("Flatten", layers)
    return blocks


def _add_trunks(graph: GraphBuilder, plan: OnnxPlan, inputs: Mapping[str, str]) -> str:
    """Add the trunks of an end-to-end model's members, and return their concatenated embeddings [1, width]."""
    token_inputs = [name for name in dict.fromkeys(plan.sequence_inputs.values()) if name != AUDIO_INPUT]
    trunks, token_ids = onnx_tracing.trace_trunks(plan, token_inputs), [inputs[name] for name in token_inputs]
    if plan.window_samples:
        return _add_window_loop(graph, trunks, plan.window_samples, inputs[AUDIO_INPUT], *token_ids)
    return graph.add_subgraph(trunks, *token_ids)[0]


def _add_window_loop(
    graph: GraphBuilder, encoder: onnx.GraphProto, max_samples: int, waveform: str, *other_inputs: str
) -> str:
    """Add a loop over the windows of ``waveform``, and return the mean of the outputs of ``encoder``.

    ``encoder`` takes the waveform, the window index, the window count and then ``other_inputs``.
    """
    sample_count = graph.add_node("Size", waveform)
    padded_sample_count = graph.add_node("Add", sample_count, graph.add_constant(max_samples - 1))
    window_count = graph.add_node("Div", padded_sample_count, graph.add_constant(max_samples))

    body = GraphBuilder(graph)
    window_index, condition = graph.create_name(), graph.create_name()
    (window_output,) = body.add_subgraph(encoder, waveform, window_index, window_count, *other_inputs)
    body_inputs = [
        make_tensor_value_info(window_index, TensorProto.INT64, []),
        make_tensor_value_info(condition, TensorProto.BOOL, []),
    ]
    body_outputs = [
        make_tensor_value_info(body.add_node("Identity", condition), TensorProto.BOOL, []),
        make_tensor_value_info(window_output, TensorProto.FLOAT, None),
    ]
    body_graph = helper.make_graph(body.nodes, "window", body_inputs, body_outputs)
    window_outputs = graph.add_node("Loop", window_count, "", body=body_graph)
    return graph.add_node("ReduceMean", window_outputs, graph.add_constant([0]), keepdims=0)


def _add_short_clip_rule(graph: GraphBuilder, rule: ShortClipRule, target: Target, waveform: str, scores: str) -> str:
    """Add the nodes that discount or withhold ``scores`` by the duration of ``waveform``, as ``Predictor`` does."""
    add_node, add_constant = graph.add_node, graph.add_constant
    sample_count = add_node("Cast", add_node("Size", waveform), to=TensorProto.DOUBLE)
    seconds = add_node("Div", sample_count, add_constant(float(SAMPLE_RATE)))
    if target.classes:
        ratio = add_node("Div", seconds, add_constant(rule.min_undiscounted_seconds))
        ratio = add_node("Min", add_node("Cast", ratio, to=TensorProto.FLOAT), add_constant(np.float32(1)))
        weight = add_node("Pow", ratio, add_constant(np.float32(PROBABILITY_EXPONENT)))
        uniform = add_constant(np.float32(1 / len(target.classes)))
        scores = add_node("Add", add_node("Mul", add_node("Sub", scores, uniform), weight), uniform)
    is_too_short = add_node("Less", seconds, add_constant(rule.min_scored_seconds))
    return add_node("Where", is_too_short, add_constant(np.float32("nan")), scores)


def _save_model(graph: GraphBuilder, input_names: Sequence[str], targets: Sequence[Target], path: Path) -> None:
    inputs = [
        make_tensor_value_info(name, TensorProto.FLOAT, [1, "samples"])
        if name == AUDIO_INPUT
        else make_tensor_value_info(name, TensorProto.INT64, [1, name])
        for name in input_names
    ]
    outputs = [
        make_tensor_value_info(target.name, TensorProto.FLOAT, [1, len(target.classes)] if target.classes else [1])
        for target in targets
    ]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "affectnet", inputs, outputs),
        opset_imports=[helper.make_opsetid("", onnx_tracing.OPSET)],
        ir_version=IR_VERSION,
        producer_name="affectnet",
        producer_version=__version__,
    )
    for initializer in graph.initializers.values():
        initializer.ClearField("metadata_props")
        model.graph.initializer.add().CopyFrom(initializer)
    classes_by_target = {target.name: target.classes for target in targets if target.classes}
    helper.set_model_props(model, {"classes": json.dumps(classes_by_target)})
    weight_bytes = sum(initializer.ByteSize() for initializer in graph.initializers.values())
    onnx.save(model, path, save_as_external_data=weight_bytes > MAX_EMBEDDED_WEIGHT_BYTES, location=ONNX_WEIGHTS_FILE)
