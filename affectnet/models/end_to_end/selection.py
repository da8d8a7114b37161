"""Scoring of a member's outputs, and selection of its best epoch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from affectnet.data.corpus import Corpus
from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.dataset import select_rows
from affectnet.data.targets import Target
from affectnet.models.custom_components import create_scorer
from affectnet.models.end_to_end.embedding import Embeddings, predict_rows
from affectnet.models.end_to_end.losses import MaskedLoss
from affectnet.models.end_to_end.network import MemberNetwork
from affectnet.models.metrics import Scorer
from affectnet.models.objective import TIE_BREAK_WEIGHT, RowOutputs, average_scores


@dataclass
class BestEpoch:
    """The best validation epoch of the member in training.

    Attributes:
        epoch: Its number, from 1. It is 0 before the first validation.
        score: Its selection score. Higher is better.
        state: Its calibrated weights, on the CPU.
    """

    epoch: int = 0
    score: float = -math.inf
    state: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_network(
        cls, network: MemberNetwork, epoch: int, score: float, outputs: Mapping[Target, RowOutputs], corpus: Corpus
    ) -> Self:
        """Copy the weights of ``network``, and fit their temperatures to its validation ``outputs``."""
        state = {key: tensor.to("cpu", copy=True) for key, tensor in network.get_trained_state().items()}
        module_names = {module: name for name, module in network.named_modules()}
        for target, (rows, values) in outputs.items():
            output_layer = network.output_layers[target]
            calibration = output_layer.compute_calibration(values, torch.from_numpy(corpus.values[target.name][rows]))
            for key, factor in calibration.items():
                buffer_key = f"{module_names[output_layer]}.{key.rpartition('.')[2]}"
                state[buffer_key] = state[buffer_key] * factor
        return cls(epoch, score, state)

    def to_dict(self) -> dict[str, Any]:
        """Serialise all but the weights, which a checkpoint stores as the member's."""
        return {"epoch": self.epoch, "score": self.score}


def predict_split(
    network: MemberNetwork, embeddings: Embeddings, store: FeatureStore, split: str
) -> dict[Target, RowOutputs]:
    """Return each target's outputs for those embedded rows that are in the member's ``split`` and have a value."""
    outputs, rows = predict_rows(network, embeddings, store.source), embeddings.indices
    corpus, split_rows = store.validated_corpus.corpus, select_rows(store, network.fold_seed, split)
    selected = {}
    for target, values in outputs.items():
        is_labeled = np.isin(rows, corpus.select_labeled_rows(split_rows, target.name))
        selected[target] = RowOutputs(rows[is_labeled], values[torch.from_numpy(is_labeled)][None])
    return selected


def compute_metrics(
    fold_outputs: Mapping[Target, Sequence[RowOutputs]],
    network: MemberNetwork,
    corpus: Corpus,
    settings: Mapping[str, Any],
    include_loss: bool,
) -> dict[Target, dict[str, Tensor]]:
    """Return the metrics of the members' mean scores, for each target that has evaluated rows.

    With ``include_loss``, the outputs must be those of ``network`` alone.
    """
    metrics = {}
    for target, outputs in fold_outputs.items():
        rows, scores = average_scores(target, outputs)
        if not len(rows):  # The Trainer limits the batches.
            continue
        values = torch.from_numpy(corpus.values[target.name][rows])
        metrics[target] = create_scorer(settings, target).compute_metrics(target.to_predictions(scores.float()), values)
        if include_loss:
            loss = MaskedLoss(target, settings).eval()
            metrics[target]["loss"] = loss.compute_losses(
                network.output_layers[target], outputs[0].values, values[None].float()
            )
    return metrics


def compute_selection_score(metrics: Mapping[Target, Mapping[str, Tensor]], settings: Mapping[str, Any]) -> float:
    """Return the mean of the targets' selection metrics. Higher is better, and the loss breaks ties."""
    scores = []
    for target, values in metrics.items():
        scorer = Scorer(target, settings)
        score = scorer.get_sign(scorer.selection_metric) * float(values[scorer.selection_metric])
        scores.append(score - TIE_BREAK_WEIGHT * float(values["loss"]))
    return float(np.nan_to_num(np.mean(scores), nan=-math.inf))
