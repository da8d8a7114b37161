"""The network of one member of an end-to-end model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any, cast, override

import torch
from torch import Tensor, nn

from affectnet.data.sequences.sources import SequenceInput
from affectnet.data.spec import WEIGHT_INIT_STREAM, EnsembleSpec, FoldSeed
from affectnet.data.targets import Target
from affectnet.features import Feature, FrameTable, SpeechEncoder
from affectnet.features.base import FeatureShape
from affectnet.features.encoder import Encoder
from affectnet.features.pipeline.config import requires_end_to_end
from affectnet.models.end_to_end.encoders import TrainableEncoder
from affectnet.models.end_to_end.heads import PooledInput, TargetHead
from affectnet.models.end_to_end.pooling import StatisticsPooling
from affectnet.models.end_to_end.prior import Prior
from affectnet.models.end_to_end.trunk import PretrainedFrames, Standardizer, TableFrames, Trunk
from affectnet.models.stacked.network import create_generator
from affectnet.models.stacked.outputs import OutputLayer
from affectnet.runs.schemas import StoredMember
from affectnet.runtime.progress import suppress_loading_bars

# (target, kind, feature, layer, weight)
type LearnedWeight = tuple[str, str, str, int | None, float]


class MemberNetwork(nn.Module, ABC):
    """A network that predicts all targets in two stages, between which windows are averaged and speakers normalised.

    Attributes:
        fold_seed: The fold and seed that it is trained on.
        max_lengths: By name, the features that it reads as sequences, with their longest window or None.
        output_layers: The output layer of each target, for one member.
        trained_keys: The keys of ``state_dict`` that a checkpoint stores. The others are pretrained weights.
    """

    fold_seed: FoldSeed
    max_lengths: dict[str, int | None]
    output_layers: dict[Target, OutputLayer]
    trained_keys: list[str]

    @property
    @abstractmethod
    def encoders(self) -> dict[str, TrainableEncoder]:
        """The pretrained encoders by feature name. Their frozen blocks are the same in all members of a model."""

    @property
    @abstractmethod
    def pooled_names(self) -> set[str]:
        """The features whose columns of the pooled feature matrix are read."""

    @abstractmethod
    def embed(self, sequences: Mapping[str, SequenceInput]) -> dict[str, Tensor]:
        """Return the embeddings [batch, width] of a batch of windows, by feature name."""

    @abstractmethod
    def predict_outputs(self, embeddings: Mapping[str, Tensor], features: Tensor) -> dict[Target, Tensor]:
        """Return each target's logits or ratings [batch, outputs], given the pooled matrix [batch, columns]."""

    @abstractmethod
    def get_training_means(self) -> dict[str, Tensor]:
        """Return the training mean [width] of each embedding that ``data.center`` applies to, by name."""

    @abstractmethod
    def find_learned_columns(self) -> dict[str, set[str]]:
        """Return, by feature, the columns of the user's tables that had values in the training rows."""

    @abstractmethod
    def iter_learned_weights(self) -> Iterator[LearnedWeight]:
        """Yield each target's modality weights and layer weights."""

    def to_dict(self) -> StoredMember:
        """Return this member's entry in a checkpoint's metadata."""
        return StoredMember(seed=self.fold_seed.seed, fold=self.fold_seed.fold, repeat=self.fold_seed.repeat)

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the entries of ``state_dict`` that a checkpoint stores, without copying them."""
        state = self.state_dict()
        return {key: state[key] for key in self.trained_keys}

    def load_trained_state(self, state: Mapping[str, Tensor]) -> None:
        """Load the result of ``get_trained_state``."""
        self.load_state_dict({key: state[key] for key in self.trained_keys}, strict=False)


class EndToEndNetwork(MemberNetwork):
    """A trunk that embeds the sequences, and a head for each target.

    Args:
        spec: The features and the targets.
        fold_seed: The member, which seeds the initial weights.
        features: The features of ``spec`` by name.
        encoders: The untrained encoders of the features of ``select_sequence_features``. The network owns them.
        settings: The model's hyperparameters.
        prior: The frozen model whose outputs are mixed with the heads'. The network owns it.

    Attributes:
        embedding_mean: The training mean of the concatenated embeddings. With ``data.center``, it is a running mean.
    """

    embedding_mean: Tensor

    def __init__(
        self,
        spec: EnsembleSpec,
        fold_seed: FoldSeed,
        features: Mapping[str, Feature],
        encoders: Mapping[str, TrainableEncoder],
        settings: Mapping[str, Any],
        prior: Prior | None = None,
    ) -> None:
        super().__init__()
        self.fold_seed = fold_seed
        frame_encoders: dict[str, PretrainedFrames | TableFrames] = {}
        poolings = []
        for shape in select_sequence_features(spec, features, settings):
            feature = features[shape.name]
            if shape.name in encoders:
                frame_encoders[shape.name] = PretrainedFrames(encoders[shape.name], settings)
            else:  # The pooled vector of a FrameTable has the mean and the SD of each column.
                frame_encoders[shape.name] = TableFrames(shape.width // 2)
            include_std = isinstance(feature, SpeechEncoder) and feature.pooling == "mean_std"
            width = frame_encoders[shape.name].width
            poolings.append(StatisticsPooling(width, settings["pooling"] == "attentive", include_std))

        self.trunk = Trunk(frame_encoders, poolings, has_cross_attention=settings["fusion"] == "cross_attention")
        widths = self.trunk.embedding_widths
        self.standardizers_by_name = {name: Standardizer(width) for name, width in widths.items()}
        self.standardizers = nn.ModuleList(self.standardizers_by_name.values())
        self.register_buffer("embedding_mean", torch.zeros(sum(widths.values())))
        self.heads_by_target: dict[Target, TargetHead] = {}
        for model_spec in spec.model_specs:
            target = spec.get_target(model_spec.target)
            self.heads_by_target[target] = TargetHead(target, spec.get_feature_slices(model_spec), widths, settings)
        self.heads = nn.ModuleList(self.heads_by_target.values())
        self.prior = prior

        self.max_lengths = {name: encoder.max_length for name, encoder in frame_encoders.items()}
        self.output_layers = {target: head.output_layer for target, head in self.heads_by_target.items()}
        pretrained_tensors = {
            id(tensor)
            for encoder in encoders.values()
            for tensor in encoder.state_dict(keep_vars=True).values()
            if not tensor.requires_grad
        }
        state = self.state_dict(keep_vars=True)
        self.trained_keys = [key for key, tensor in state.items() if id(tensor) not in pretrained_tensors]

    @property
    @override
    def encoders(self) -> dict[str, TrainableEncoder]:
        items = self.trunk.encoders_by_name.items()
        return {name: frames.encoder for name, frames in items if isinstance(frames, PretrainedFrames)}

    @property
    @override
    def pooled_names(self) -> set[str]:
        names = {name for head in self.heads_by_target.values() for name in head.pooled_names}
        return names | set(self.prior.stored["features"].values()) if self.prior else names

    @override
    def to_dict(self) -> StoredMember:
        member = super().to_dict()
        if self.prior:
            member["prior"] = self.prior.stored
        return member

    @override
    def embed(self, sequences: Mapping[str, SequenceInput]) -> dict[str, Tensor]:
        return self.trunk(sequences)

    def standardize_embeddings(self, embeddings: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the heads' inputs, from the result of ``embed``."""
        return {name: standardizer(embeddings[name]) for name, standardizer in self.standardizers_by_name.items()}

    @override
    def predict_outputs(self, embeddings: Mapping[str, Tensor], features: Tensor) -> dict[Target, Tensor]:
        inputs = self.standardize_embeddings(embeddings)
        outputs = {target: head(inputs, features) for target, head in self.heads_by_target.items()}
        return self.prior(outputs, features, self.output_layers) if self.prior else outputs

    @override
    def get_training_means(self) -> dict[str, Tensor]:
        return split_embeddings(self.embedding_mean, self.trunk.embedding_widths)

    @override
    def find_learned_columns(self) -> dict[str, set[str]]:
        learned_columns: dict[str, set[str]] = {}
        for target, head in self.heads_by_target.items():
            for module in head.pooled_inputs:
                if isinstance(module, PooledInput) and (shape := module.feature_slice.feature).is_user_table:
                    names = [column for column in shape.columns if column.casefold() != target.name.casefold()]
                    had_values = module.moments[:2, 0].ne(0).any(0).tolist()
                    learned_columns.setdefault(shape.name, set()).update(compress(names, had_values))
        return learned_columns

    @override
    def iter_learned_weights(self) -> Iterator[LearnedWeight]:
        for target, head in self.heads_by_target.items():
            for name, weight in head.iter_modality_weights():
                yield target.name, "modality", name, None, weight
            pooled_inputs = dict(zip(head.pooled_names, head.pooled_inputs, strict=True))
            for name in head.feature_names:
                frames = self.trunk.encoders_by_name.get(name)
                if isinstance(frames, PretrainedFrames):
                    weights = frames.compute_layer_weights().tolist()
                else:
                    weights = [] if frames else cast(PooledInput, pooled_inputs[name]).layer_weights.tolist()
                for layer, weight in enumerate(weights if len(weights) > 1 else ()):
                    yield target.name, "layer", name, layer, weight


class NetworkFactory:
    """Creates the untrained networks of one model, which share their pretrained weights.

    Args:
        spec: The features and the targets.
        features: The features by name. Only the encoders and the frame tables are needed.
        settings: The model's hyperparameters.
    """

    def __init__(self, spec: EnsembleSpec, features: Mapping[str, Feature], settings: Mapping[str, Any]) -> None:
        self._spec, self._features, self._settings = spec, features, settings
        with torch.inference_mode(False), torch.random.fork_rng([]), suppress_loading_bars():
            self._encoders = {
                shape.name: TrainableEncoder(feature, settings["lora_rank"])
                for shape in select_sequence_features(spec, features, settings)
                if isinstance(feature := features[shape.name], Encoder)
            }

    def create_network(self, fold_seed: FoldSeed, prior: Prior | None = None) -> EndToEndNetwork:
        """Return a network whose initial weights depend only on ``fold_seed``."""
        with torch.inference_mode(False), torch.random.fork_rng([]):
            seed = create_generator(fold_seed.get_entropy(WEIGHT_INIT_STREAM)).initial_seed()
            torch.default_generator.manual_seed(seed)
            encoders = {name: encoder.clone_untrained() for name, encoder in self._encoders.items()}
            return EndToEndNetwork(self._spec, fold_seed, self._features, encoders, self._settings, prior)


def select_sequence_features(
    spec: EnsembleSpec, features: Mapping[str, Feature], settings: Mapping[str, Any]
) -> list[FeatureShape]:
    """Return the inputs whose frames a model with ``settings`` needs, and not only their pooled vectors."""
    inputs = [shape for shape in spec.features if shape.name in spec.input_names]
    return [shape for shape in inputs if needs_frames(features.get(shape.name), settings)]


def needs_frames(feature: Feature | None, settings: Mapping[str, Any]) -> bool:
    """Return whether a model with ``settings`` reads ``feature`` as a sequence."""
    if not isinstance(feature, Encoder):
        return isinstance(feature, FrameTable)
    if isinstance(feature, SpeechEncoder) and feature.full_window:
        return False
    uses_frames = settings["pooling"] == "attentive" or settings["fusion"] == "cross_attention"
    is_augmented = settings["augment"] is True and isinstance(feature, SpeechEncoder)
    return requires_end_to_end(feature) or uses_frames or is_augmented


def split_embeddings(values: Tensor, widths: Mapping[str, int]) -> dict[str, Tensor]:
    """Split concatenated embeddings [..., total width] into views by name."""
    return dict(zip(widths, values.split(list(widths.values()), dim=-1), strict=True)) if widths else {}
