"""The training loss of a stacked network's members, and their evaluation on a split."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from affectnet.data.stacked_batches import PADDING_INDEX, StackedBatch
from affectnet.data.targets import Target
from affectnet.models.metrics import Scorer
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.network import StackedNetwork

# One evaluation step's outputs [members, rows, any], and its targets and row indices, both [fold seeds, rows].
type StepOutputs = tuple[Tensor, Tensor, Tensor]

# The weight of the loss in the selection score, where it only breaks ties.
TIE_BREAK_WEIGHT = 1e-9


class RowOutputs(NamedTuple):
    """The indices of some manifest ``rows``, and the outputs or scores ``[models, rows, outputs]`` for them."""

    rows: np.ndarray
    values: Tensor


@dataclass(frozen=True)
class Evaluation:
    """The results of one stacked network on one split.

    Attributes:
        fold_outputs: The outputs for each fold and seed.
        fold_targets: The target values ``[rows]`` for each fold and seed.
        predictions: ``[models, fold seeds, padded rows]``.
        targets: ``[fold seeds, padded rows]``, with NaN as padding.
        metrics: A tensor ``[members]`` for each metric name and for ``loss``.
        perturbed_losses: The loss under each perturbed modality weight, ``[members, features]``. The last dimension is
            empty if no finite differences were computed.
    """

    fold_outputs: list[RowOutputs]
    fold_targets: list[Tensor]
    predictions: Tensor
    targets: Tensor
    metrics: dict[str, Tensor]
    perturbed_losses: Tensor


@dataclass(frozen=True)
class Objective:
    """A stacked network with its metrics and its loss. ``custom_loss`` is None for a built-in loss."""

    network: StackedNetwork
    scorer: Scorer
    custom_loss: Callable[..., Tensor] | None

    def compute_losses(self, outputs: Tensor, targets: Tensor, members: slice) -> Tensor:
        """Compute the losses ``[members]`` from ``[members, rows, outputs]`` and ``[members, rows]``."""
        if self.custom_loss is None:
            return self.network.output_layer.compute_losses(outputs, targets, members)
        if isinstance(self.custom_loss, nn.Module):  # Training runs on the accelerator, and evaluation on the CPU.
            self.custom_loss.to(outputs.device).train(self.network.training)
        return self.network.output_layer.compute_custom_losses(self.custom_loss, outputs, targets, members)

    def compute_training_loss(self, outputs: Tensor, batch: StackedBatch) -> Tensor:
        """Compute the sum of the members' losses, whose gradient for each member is that of its individual loss."""
        targets = torch.cat([batch.targets] * len(self.network.feature_slices))
        # Speaker normalisation can remove part of the emotion from a row, which makes its label less certain.
        if batch.is_centered is not None and self.custom_loss is None:
            targets = self.network.output_layer.smooth_labels(targets)
        return self.compute_losses(outputs, targets, ALL_MEMBERS).sum()

    def evaluate(self, step_outputs: Sequence[StepOutputs]) -> Evaluation:
        """Compute each member's metrics over all the steps of a validation or test epoch."""
        network, target = self.network, self.network.target
        outputs, targets, row_indices = (torch.cat(tensors, dim=1) for tensors in zip(*step_outputs, strict=True))
        output_variants = outputs.split(target.output_count, dim=2)  # The unperturbed outputs come first.
        clipped_outputs = network.output_layer.clip_outputs(output_variants[0], ALL_MEMBERS)
        predictions = target.to_predictions(clipped_outputs)

        fold_outputs, fold_targets, fold_metrics, fold_losses = [], [], [], []
        for index, row_count in enumerate((row_indices != PADDING_INDEX).sum(1).tolist()):
            members = slice(index, None, network.fold_seed_count)
            values = targets[index, :row_count]
            member_targets = values.expand(len(network.feature_slices), -1)
            losses = [
                self.compute_losses(variant[members, :row_count].double(), member_targets, members)
                for variant in output_variants
            ]
            fold_outputs.append(
                RowOutputs(row_indices[index, :row_count].numpy(), clipped_outputs[members, :row_count])
            )
            fold_targets.append(values)
            fold_metrics.append(self.scorer.compute_metrics(predictions[members, :row_count], values))
            fold_losses.append(torch.stack(losses, 1))

        member_losses = torch.stack(fold_losses, 1).flatten(0, 1)  # [members, variants]
        metrics = {name: torch.stack([fold[name] for fold in fold_metrics], 1).flatten() for name in fold_metrics[0]}
        return Evaluation(
            fold_outputs,
            fold_targets,
            predictions.unflatten(0, (-1, network.fold_seed_count)),
            targets,
            metrics | {"loss": member_losses[:, 0]},
            member_losses[:, 1:],
        )

    def compute_selection_scores(self, evaluation: Evaluation) -> Tensor:
        """Compute the scores ``[members]`` that select the best epoch. Higher is better, and the loss breaks ties."""
        name = self.scorer.selection_metric
        return self.scorer.get_sign(name) * evaluation.metrics[name] - TIE_BREAK_WEIGHT * evaluation.metrics["loss"]

    def calibrate_members(
        self, state_dict: MutableMapping[str, Tensor], members: list[int], evaluation: Evaluation
    ) -> None:
        """Fit the temperature of ``members`` to ``evaluation``, and write it to a copy of the network's state."""
        fold_seed_count = self.network.fold_seed_count
        for index in {member % fold_seed_count for member in members}:
            fold_members = [member for member in members if member % fold_seed_count == index]
            outputs = evaluation.fold_outputs[index].values[[member // fold_seed_count for member in fold_members]]
            calibration = self.network.output_layer.compute_calibration(outputs, evaluation.fold_targets[index])
            for key, values in calibration.items():
                state_dict[key][fold_members] = values.to(state_dict[key])


def average_scores(target: Target, member_outputs: Sequence[RowOutputs]) -> RowOutputs:
    """Average each row's scores, in float64, over the entries of ``member_outputs`` that contain the row."""
    all_rows = np.concatenate([outputs.rows for outputs in member_outputs])
    rows, inverse_indices, counts = np.unique(all_rows, return_inverse=True, return_counts=True)
    scores = torch.cat([target.to_scores(outputs.values) for outputs in member_outputs], dim=1).double()
    sums = scores.new_zeros(len(scores), len(rows), target.output_count)
    sums = sums.index_add(1, torch.from_numpy(inverse_indices), scores)
    return RowOutputs(rows, sums / torch.from_numpy(counts)[:, None])
