"""The closed-form solution of linear probes: all subsets, targets and penalties from one pass over a fold's rows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from affectnet.data.feature_store import FeatureStore
from affectnet.data.ridge import clip_row_norms, compute_correlation, solve_ridge
from affectnet.data.scaling import standardize_features
from affectnet.data.spec import ModelSpec
from affectnet.data.stacked_batches import (
    PADDING_INDEX,
    UNCENTERED_ROW_INTERVAL,
    SplitDataset,
    subtract_speaker_offsets,
)
from affectnet.data.targets import Target
from affectnet.errors import InputError
from affectnet.models.stacked.layers import ALL_MEMBERS, compute_weighted_sum
from affectnet.models.stacked.outputs import create_output_layer, fit_logit_factors
from affectnet.runtime.tensors import move_to_device

# The limit on min(rows, columns). A solve holds up to six square float64 matrices of this size: 3 GB.
MAX_SYSTEM_SIZE = 8_000
MAX_CHUNK_ELEMENTS = 1 << 22
MIN_CHUNK_ROWS = 256
# The standard deviation of the logits at the centre of the temperature search.
INITIAL_LOGIT_STD = 1.5
# The candidate factors on the class offsets of linear discriminant analysis.
OFFSET_SHRINKAGES = (0.0, 0.25, 0.5, 0.75, 1.0)
# The prior of a class without training rows.
MIN_CLASS_PRIOR = 1e-12


@dataclass(frozen=True)
class FittedProbes:
    """The probes of one target on one fold and seed.

    Attributes:
        weight: ``[models, outputs, columns]``, over the union of the models' features.
        bias: ``[models, outputs]``.
        penalties: The selected penalty ``[models]``.
        outputs: ``[models, rows, outputs]`` by split name.
    """

    weight: Tensor
    bias: Tensor
    penalties: Tensor
    outputs: dict[str, Tensor]


class RidgeSolutions(NamedTuple):
    """The ridge regressions of one target under every penalty.

    Attributes:
        weights: ``[penalties, models, outputs, columns]``.
        biases: ``[penalties, models, outputs]``.
        covariances: The training covariance of the scores and the responses, ``[penalties, models, outputs, outputs]``.
        responses: The encoded training targets ``[rows, outputs]``.
    """

    weights: Tensor
    biases: Tensor
    covariances: Tensor
    responses: Tensor


class ProbeInputs:
    """The design matrix of one target's probes: the union of their features, standardised and with layers mixed.

    In the methods, ``fold_index`` is an index into the ensemble's ``fold_seeds``.
    """

    def __init__(self, feature_store: FeatureStore, model_specs: Sequence[ModelSpec], device: torch.device) -> None:
        ensemble_spec, target_name = feature_store.spec, model_specs[0].target
        used_names = {name for model_spec in model_specs for name in model_spec.features}
        feature_names = tuple(feature.name for feature in ensemble_spec.features if feature.name in used_names)
        union_spec = ModelSpec(target_name, feature_names, model_specs[0].layer)

        self.target = ensemble_spec.get_target(target_name)
        self.feature_slices = ensemble_spec.get_feature_slices(union_spec)
        self.subsets = [tuple(map(feature_names.index, model_spec.features)) for model_spec in model_specs]
        self.datasets = {
            split: feature_store.get_split_dataset((union_spec,), split) for split in ("train", "val", "test")
        }
        self.statistics = feature_store.get_training_statistics(target_name)
        self.is_within_speakers = self.datasets["train"].fetch_speaker_means is not None
        self._columns = ensemble_spec.get_column_indices(union_spec)
        self._device = device
        self._layer_weights = {
            index: self.statistics.get_layer_weights(feature_slice)
            for index, feature_slice in enumerate(self.feature_slices)
            if feature_slice.depth > 1
        }

    def get_row_indices(self, fold_index: int, split: str) -> np.ndarray:
        """Return the rows of ``split``. The training rows include their augmented copies."""
        dataset = self.datasets[split]
        row_indices = dataset.row_indices[fold_index]
        return dataset.add_copy_indices(row_indices) if split == "train" else row_indices

    def get_design_key(self, fold_index: int) -> Hashable:
        """Return a key that is equal for targets with the same training design matrix."""
        arrays = [self._columns, self.get_row_indices(fold_index, "train"), self.statistics.mean[fold_index].numpy()]
        arrays += [weights[fold_index].numpy() for weights in self._layer_weights.values()]
        return self.is_within_speakers, *(array.tobytes() for array in arrays)

    def get_targets(self, fold_index: int, split: str) -> Tensor:
        """Return the float64 target values or soft labels of ``split``."""
        return self.datasets[split].targets[self.get_row_indices(fold_index, split)].to(self._device, torch.float64)

    def iter_chunks(self, fold_index: int, split: str) -> Iterator[Tensor]:
        """Yield the design matrix of ``split`` in float64 chunks ``[rows, columns]``."""
        return self._iter_row_chunks(fold_index, self.datasets[split], self.get_row_indices(fold_index, split), split)

    def get_copy_pairs(self, fold_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the training clips' augmented copies, and the row of each one's original."""
        dataset = self.datasets["train"]
        originals = dataset.row_indices[fold_index]
        copies = dataset.copy_indices[originals]
        is_copy = copies != PADDING_INDEX
        return copies[is_copy], originals.repeat(is_copy.sum(1))

    def iter_copy_differences(self, fold_index: int) -> Iterator[Tensor]:
        """Yield each augmented copy's row of the design matrix minus its original's, in chunks ``[rows, columns]``."""
        dataset = replace(self.datasets["train"], fetch_speaker_means=None)
        copies, originals = (
            self._iter_row_chunks(fold_index, dataset, rows, "train") for rows in self.get_copy_pairs(fold_index)
        )
        return map(torch.sub, copies, originals)

    def _iter_row_chunks(
        self, fold_index: int, dataset: SplitDataset, rows: np.ndarray, split: str
    ) -> Iterator[Tensor]:
        row_indices = torch.from_numpy(rows)
        mean, std, outlier_limit = (
            move_to_device(statistic[fold_index, self._columns], self._device)
            for statistic in (self.statistics.mean, self.statistics.std, self.statistics.outlier_limit)
        )
        # With on-the-fly extraction, the training clips get the augmentation of the first epoch.
        epoch = 0 if split == "train" and not dataset.is_precomputed else None
        chunk_size = max(MIN_CHUNK_ROWS, MAX_CHUNK_ELEMENTS // len(self._columns))
        for positions in torch.arange(len(row_indices))[None].split(chunk_size, dim=1):
            chunk_rows = row_indices[positions]
            values = move_to_device(dataset.fetch_features(chunk_rows, epoch), self._device)
            if dataset.fetch_speaker_means:
                is_centered = positions % UNCENTERED_ROW_INTERVAL > 0
                speaker_means, speaker_weights = dataset.fetch_speaker_means(chunk_rows, is_centered)
                values = subtract_speaker_offsets(values, speaker_means, mean, speaker_weights)
            z_scores = standardize_features(values, mean, std, outlier_limit)
            features = list(z_scores.split([len(feature_slice.columns) for feature_slice in self.feature_slices], 2))
            for index, layer_weights in self._layer_weights.items():
                layers = features[index].split(self.feature_slices[index].width, dim=2)
                weights = move_to_device(layer_weights[fold_index, None], self._device)
                features[index] = compute_weighted_sum(layers, weights)
            yield torch.cat(features, dim=2)[0].double()

    def apply_linear(self, fold_index: int, split: str, weight: Tensor, bias: Tensor) -> Tensor:
        """Compute ``[..., rows, outputs]`` on ``split`` from ``weight`` ``[..., outputs, columns]`` and ``bias``."""
        flat_weight = weight.flatten(0, -2)
        products = torch.cat([flat_weight @ chunk.T for chunk in self.iter_chunks(fold_index, split)], dim=1)
        return (products.unflatten(0, bias.shape) + bias[..., None]).mT


def fit_probes(
    feature_store: FeatureStore,
    model_specs: Sequence[ModelSpec],
    settings: Mapping[str, Any],
    device: torch.device,
    splits: Sequence[str] = (),
) -> Iterator[dict[str, FittedProbes]]:
    """Fit the probes of ``model_specs``, and yield them by target name for each fold and seed.

    Args:
        feature_store: The features and folds.
        model_specs: The targets and feature subsets. All must use the same layer.
        settings: The hyperparameters of ``LinearProbe``.
        device: The device to compute on. Any but CUDA means the CPU, because MPS has no float64.
        splits: The splits on which to compute ``FittedProbes.outputs``.
    """
    device = device if device.type == "cuda" else torch.device("cpu")
    specs_by_target: dict[str, list[ModelSpec]] = {}
    for model_spec in model_specs:
        specs_by_target.setdefault(model_spec.target, []).append(model_spec)
    target_inputs = [ProbeInputs(feature_store, specs, device) for specs in specs_by_target.values()]

    # Seeds with the same training and validation rows have the same solution.
    probes_by_row_set: dict[Hashable, dict[str, FittedProbes]] = {}
    for fold_index, row_set_key in enumerate(feature_store.get_row_set_keys("")):
        if row_set_key not in probes_by_row_set:
            inputs_by_design: dict[Hashable, list[ProbeInputs]] = {}
            for inputs in target_inputs:
                inputs_by_design.setdefault(inputs.get_design_key(fold_index), []).append(inputs)
            probes_by_row_set[row_set_key] = {
                inputs.target.name: _select_probes(inputs, fold_index, solutions, settings, splits)
                for shared_inputs in inputs_by_design.values()
                for inputs, solutions in _solve_ridges(
                    shared_inputs, fold_index, settings["penalties"], settings["consistency"]
                )
            }
        yield probes_by_row_set[row_set_key]


def _solve_ridges(
    target_inputs: Sequence[ProbeInputs], fold_index: int, penalties: Sequence[float], consistency: float
) -> Iterator[tuple[ProbeInputs, RidgeSolutions]]:
    """Solve the ridge regressions of several targets that share a design matrix."""
    design = target_inputs[0]
    row_count = len(design.get_row_indices(fold_index, "train"))
    widths = [feature_slice.width for feature_slice in design.feature_slices]
    subsets = list(dict.fromkeys(subset for inputs in target_inputs for subset in inputs.subsets))
    # The consistency penalty is a further row for each copy, with a response of 0.
    system_row_count = row_count + (len(design.get_copy_pairs(fold_index)[0]) if consistency else 0)
    if consistency and system_row_count == row_count:
        raise InputError(f"model.consistency={consistency} compares augmented copies. Set data.augment.copies.")
    if min(system_row_count, sum(widths)) > MAX_SYSTEM_SIZE:
        raise InputError(
            f"LinearProbe supports over {MAX_SYSTEM_SIZE:,} training rows or columns, but not both. Got "
            f"{sum(widths):,} columns and {system_row_count:,} rows. Use fewer features, or AffectModel."
        )
    responses = [inputs.target.encode_targets(inputs.get_targets(fold_index, "train")) for inputs in target_inputs]
    centered_responses = torch.cat(responses, dim=1)
    centered_responses = centered_responses - centered_responses.mean(0)
    # Augmented copies, soft labels and speaker normalisation give the standardised columns a non-zero mean.
    column_means = None
    if design.is_within_speakers or row_count != len(design.statistics.targets[fold_index]):
        column_means = sum(chunk.sum(0) for chunk in design.iter_chunks(fold_index, "train")) / row_count

    # The covariance of the columns and the responses is accumulated during the solver's pass over the rows.
    cross_covariance = centered_responses.new_empty(sum(widths), centered_responses.shape[1])

    def iter_training_chunks() -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        cross_covariance.zero_()
        for chunk in design.iter_chunks(fold_index, "train"):
            if column_means is not None:
                chunk.sub_(column_means)
            chunk_responses = centered_responses[start : start + len(chunk)]
            cross_covariance.addmm_(chunk.T, chunk_responses, alpha=1 / row_count)
            start += len(chunk)
            yield chunk, chunk_responses
        if consistency:
            for differences in design.iter_copy_differences(fold_index):
                yield differences * consistency**0.5, differences.new_zeros(len(differences), len(cross_covariance.T))

    feature_penalties = centered_responses.new_tensor(penalties)[:, None] * centered_responses.new_tensor(widths)
    all_weights = solve_ridge(iter_training_chunks, system_row_count, widths, subsets, feature_penalties)
    output_counts = [inputs.target.output_count for inputs in target_inputs]
    target_weights, target_covariances = all_weights.split(output_counts, 3), cross_covariance.split(output_counts, 1)
    for index, inputs in enumerate(target_inputs):
        subset_indices = [subsets.index(subset) for subset in inputs.subsets]
        weights = target_weights[index][:, :, subset_indices].permute(0, 2, 3, 1)
        biases = weights.new_zeros(weights.shape[:3]) if column_means is None else -weights @ column_means
        yield inputs, RidgeSolutions(weights, biases, weights @ target_covariances[index], responses[index])


def _select_probes(
    inputs: ProbeInputs, fold_index: int, solutions: RidgeSolutions, settings: Mapping[str, Any], splits: Sequence[str]
) -> FittedProbes:
    """Select each model's penalty and calibrate its outputs, both on the validation rows."""
    target, val_targets = inputs.target, inputs.get_targets(fold_index, "val")
    scores = clip_row_norms(inputs.apply_linear(fold_index, "val", solutions.weights, solutions.biases))
    correlations = compute_correlation(scores, target.encode_targets(val_targets)).nan_to_num(-1)  # [penalties, models]
    # A tie, as with a single validation row or class, goes to the penalty nearest the middle of the list.
    penalty_count, model_count = correlations.shape
    distances = (torch.arange(penalty_count).to(correlations) - penalty_count // 2).abs()[:, None]
    penalty_indices = (correlations - 1e-9 * distances).argmax(0)
    best = penalty_indices, torch.arange(model_count, device=correlations.device)

    if target.classes:
        matrix, offset = _fit_discriminant(
            target, scores[best], val_targets, solutions.responses, solutions.covariances[best], settings
        )
    else:
        matrix, offset = _fit_rating_scale(scores[best], solutions.responses, settings["spread_ratings"])
    weight = matrix @ solutions.weights[best]
    bias = (matrix @ solutions.biases[best][..., None])[..., 0] + offset

    output_layer = create_output_layer(target, 1, settings)
    output_layer.fit_statistics(ALL_MEMBERS, inputs.statistics.targets[fold_index])
    outputs = {
        split: output_layer.clip_outputs(
            inputs.apply_linear(fold_index, split, weight, bias).float().cpu(), ALL_MEMBERS
        )
        for split in splits
    }
    penalties = torch.tensor(settings["penalties"], dtype=torch.float64)[penalty_indices.cpu()]
    return FittedProbes(weight.float().cpu(), bias.float().cpu(), penalties, outputs)


def _fit_rating_scale(scores: Tensor, responses: Tensor, spread_ratings: bool) -> tuple[Tensor, Tensor]:
    """Return the factor ``[models, 1, 1]`` and offset ``[models, 1]`` that map centred ``scores`` to ratings.

    With ``spread_ratings`` the factor matches the standard deviation of the training ratings, which maximises CCC.
    """
    score_std = scores.square().mean(1).sqrt()
    factor = torch.where((score_std > 0) & spread_ratings, responses.std(correction=0) / score_std, 1)
    return factor[..., None], responses.mean(0).expand_as(factor)


def _fit_discriminant(
    target: Target, scores: Tensor, labels: Tensor, responses: Tensor, covariances: Tensor, settings: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Map ridge scores to logits by regularised linear discriminant analysis.

    The raw scores would rarely select a class that lies between two others (the masking problem).

    Args:
        target: The classification target.
        scores: The centred validation scores ``[models, rows, classes]``.
        labels: The validation class indices ``[rows]``.
        responses: The one-hot or soft training labels ``[training rows, classes]``.
        covariances: The training covariance of the scores and the responses, ``[models, classes, classes]``.
        settings: The hyperparameters of ``LinearProbe``.

    Returns:
        The matrix ``[models, classes, classes]`` and the offset ``[models, classes]`` of the affine map.
    """
    if not settings["calibrate"]:
        return torch.ones_like(scores[:, 0]).diag_embed(), responses.mean(0).expand_as(scores[:, 0])
    priors = responses.mean(0).clamp(min=MIN_CLASS_PRIOR)
    is_present = priors > MIN_CLASS_PRIOR
    matrix = torch.linalg.inv((priors + 1 / len(responses)).diag() - covariances)

    # The training rows overestimate the distances between the classes, so validation selects their shrinkage.
    distances = (covariances @ matrix).diagonal(dim1=1, dim2=2) / priors
    offsets = -distances / 2 * scores.new_tensor(OFFSET_SHRINKAGES)[:, None, None]  # [shrinkages, models, classes]
    logits = scores @ matrix.mT + offsets[:, :, None]
    logit_std = logits[..., is_present].var(3, correction=0).mean(2, keepdim=True).sqrt()
    factors = torch.where(logit_std > 0, INITIAL_LOGIT_STD / logit_std, 0)
    scaled_logits = (logits * factors[..., None]).flatten(0, 1).float().cpu()
    corrections = fit_logit_factors(scaled_logits, labels.long().cpu(), priors.log().float().cpu())
    factors = factors * corrections.to(factors).view_as(factors)

    log_probabilities = (logits * factors[..., None] + priors.log()).log_softmax(3)
    log_likelihoods = (log_probabilities * target.encode_targets(labels)).sum((2, 3))
    best = log_likelihoods.argmax(0), torch.arange(len(matrix), device=matrix.device)
    weighted_log_priors = torch.where(is_present, 1 - float(settings["class_weights"]), 1) * priors.log()
    return matrix * factors[best][..., None], offsets[best] * factors[best] + weighted_log_priors
