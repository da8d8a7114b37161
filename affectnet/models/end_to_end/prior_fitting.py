"""Estimation of a prior's output maps on the training rows, and of their weights on the validation rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from affectnet.data.corpus import Corpus
from affectnet.data.feature_store import FeatureStore
from affectnet.data.labels.emotions import get_canonical_emotion
from affectnet.data.scaling import invert_std, sample_rows
from affectnet.data.targets import Target
from affectnet.models.end_to_end.prior import DEFAULT_PRIOR_WEIGHT, OutputMap, Prior, list_source_classes
from affectnet.models.objective import RowOutputs
from affectnet.models.stacked.layers import ALL_MEMBERS
from affectnet.models.stacked.outputs import OutputLayer, fit_logit_factors

# The precisions of the Gaussian priors on a map's weights, whose inputs are standardised. The weights of a matched
# class stay near the identity, and those of any other output near zero.
MATCHED_PRECISION, UNMATCHED_PRECISION = 5.0, 1.0
MAX_SOLVER_ITERATIONS = 50
CANDIDATE_WEIGHTS = torch.linspace(0.02, 0.98, 25)
# The weight has a symmetric Beta prior with this many pseudo-counts, because the validation rows may be few.
WEIGHT_PSEUDO_COUNT = 2.0


def match_classes(target: Target, source_targets: Sequence[Target]) -> dict[str, int]:
    """Return the index of the source output for each class of ``target`` that has one, by name or by a usual alias.

    >>> from affectnet.data.targets import make_target
    >>> match_classes(make_target("mood", ["Sad", "bored", "joy"]), [make_target("emotion", ["happiness", "sadness"])])
    {'Sad': 1, 'joy': 0}
    """
    indices: dict[str, int] = {}
    for index, (source_target, label) in enumerate(list_source_classes(source_targets)):
        if label is None:
            continue
        # A name such as "high" or "1" has a common meaning only within one target.
        is_same_target = source_target.name.casefold() == target.name.casefold()
        for name in target.classes:
            emotion = get_canonical_emotion(name)
            is_same_emotion = emotion is not None and emotion == get_canonical_emotion(label)
            if (is_same_target and name.casefold() == label.casefold()) or (is_same_emotion and name not in indices):
                indices[name] = index
    return {name: indices[name] for name in target.classes if name in indices}


def fit_output_maps(prior: Prior, output_layers: Mapping[Target, OutputLayer], store: FeatureStore) -> None:
    """Fit the maps and the statistics of ``prior`` on the training rows of the only fold seed of ``store``."""
    corpus, device = store.validated_corpus.corpus, prior.columns.device
    for target, output_map in prior.maps_by_target.items():
        statistics = store.get_training_statistics(target.name)
        prior.moments.copy_(torch.cat([statistics.mean, statistics.outlier_limit])[:, prior.columns.cpu()])
        rows = sample_rows(store.get_row_indices(target.name, "train", soft=True)[0], corpus.manifest.ids)
        labels = torch.from_numpy(corpus.get_target_values(target.name, soft=True)[rows]).float().to(device)
        with torch.autocast(device.type, enabled=False):
            batches = (store.source.read_rows(batch).to(device) for batch in store.source.split_rows(rows))
            source_outputs = torch.cat([prior.compute_source_outputs(batch) for batch in batches])
            _fit_output_map(
                output_map, target, prior.source_spec.targets, source_outputs, labels, output_layers[target]
            )


def _fit_output_map(
    output_map: OutputMap,
    target: Target,
    source_targets: Sequence[Target],
    source_outputs: Tensor,
    labels: Tensor,
    output_layer: OutputLayer,
) -> None:
    """Set ``output_map`` to the maximum a posteriori estimate under the target's built-in loss.

    Args:
        output_map: The map.
        target: Its target.
        source_targets: The targets of the source.
        source_outputs: The source's outputs [rows, source outputs].
        labels: The ratings or class indices [rows], or soft labels [rows, classes].
        output_layer: The target's output layer, with its statistics.
    """
    # Centring removes the bias that the source has on a new corpus. The logits of one target share their scale.
    mean, variances = source_outputs.mean(0), source_outputs.var(0, correction=0)
    blocks = variances.split([source_target.output_count for source_target in source_targets])
    factor = invert_std(torch.cat([block.mean().expand_as(block) for block in blocks]).sqrt())
    inputs = (source_outputs - mean) * factor

    identity, precisions = torch.zeros_like(output_map.matrix), torch.full_like(output_map.offset, UNMATCHED_PRECISION)
    for name, source_index in match_classes(target, source_targets).items():
        identity[source_index, target.classes.index(name)] = 1
        precisions[target.classes.index(name)] = MATCHED_PRECISION
    parameters = [torch.zeros_like(identity), torch.zeros_like(output_map.offset), identity.new_zeros(())]
    deviation, offset, log_scale = (parameter.requires_grad_() for parameter in parameters)
    optimizer = torch.optim.LBFGS(parameters, max_iter=MAX_SOLVER_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        outputs = output_layer((inputs @ (identity * log_scale.exp() + deviation) + offset)[None])
        penalty = (precisions * deviation.square()).sum() + offset.square().sum() + log_scale.square()
        objective = output_layer.compute_losses(outputs, labels[None], ALL_MEMBERS)[0] + penalty / (2 * len(labels))
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    with torch.no_grad():
        output_map.matrix.copy_(factor[:, None] * (identity * log_scale.exp() + deviation))
        output_map.offset.copy_(offset - mean @ output_map.matrix)


def select_mixing_weights(
    prior: Prior,
    output_layers: Mapping[Target, OutputLayer],
    predict: Callable[[], Mapping[Target, RowOutputs]],
    corpus: Corpus,
) -> None:
    """Set the weight of each map to its maximum a posteriori estimate on the validation rows.

    Args:
        prior: The member's prior.
        output_layers: The member's output layers.
        predict: Returns the member's validation outputs under the current weights.
        corpus: The labels.
    """
    endpoints = []
    for weight in (0, 1):
        for output_map in prior.maps_by_target.values():
            output_map.mixing_weight.fill_(weight)
        endpoints.append(predict())

    weight_penalties = -WEIGHT_PSEUDO_COUNT * (CANDIDATE_WEIGHTS * (1 - CANDIDATE_WEIGHTS)).log()
    for target, output_map in prior.maps_by_target.items():
        (rows, member_outputs), (_, prior_outputs) = (outputs[target] for outputs in endpoints)
        output_map.mixing_weight.fill_(DEFAULT_PRIOR_WEIGHT)
        if len(rows) > 1:
            candidates = member_outputs.float().lerp(prior_outputs.float(), CANDIDATE_WEIGHTS[:, None, None])
            losses = _compute_total_losses(target, output_layers[target], candidates, corpus.values[target.name][rows])
            output_map.mixing_weight.fill_(CANDIDATE_WEIGHTS[(losses + weight_penalties).argmin()])


def _compute_total_losses(target: Target, output_layer: OutputLayer, candidates: Tensor, labels: np.ndarray) -> Tensor:
    """Return the negative log-likelihoods [candidates] of outputs [candidates, rows, outputs] at their best scale."""
    values = torch.from_numpy(labels)
    if not target.classes:
        losses = output_layer.compute_losses(candidates, values.float().expand(len(candidates), -1), ALL_MEMBERS)
        return len(labels) / 2 * losses.clamp(min=torch.finfo().eps).log()
    logits = candidates * fit_logit_factors(candidates, values.long())[:, None, None]
    return F.cross_entropy(logits.mT, values.long().expand(len(logits), -1), reduction="none").sum(1)
