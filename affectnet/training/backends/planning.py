"""Partitioning of a study's model specs into groups that fit in device memory."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import batched, chain

import torch

from affectnet.data.sources import fits_in_memory
from affectnet.data.spec import ModelGroup, ModelSpec, are_aligned_blocks
from affectnet.models.architecture import Architecture
from affectnet.models.module import AffectModule
from affectnet.models.optimization import DEFAULT_MAX_EPOCHS
from affectnet.runtime.distributed import get_min_gpu_memory
from affectnet.training.backends.base import GroupPlan, Workload

# The target number of weights in a group on a CPU. It amortizes the fixed cost of a step, and more gain little.
CPU_GROUP_WEIGHTS = 5_000_000
# A weight takes 28 bytes with its gradient, optimizer state and copies, so the largest group fills a third of a GPU.
GPU_BYTES_PER_GROUP_WEIGHT = 300
# The fold seeds of a spec are trained together unless their weights exceed the target by this factor.
MAX_OVERSIZE_FACTOR = 4
# The limit on the elements in a group's copy of its inputs and in its outputs. On a GPU it is a tenth of the memory.
MAX_GROUP_ELEMENTS = 1 << 26
GPU_BYTES_PER_GROUP_ELEMENT = 40
# Inputs whose widths fall in one bucket share a group, because padding costs less than stepping two groups.
CPU_WIDTH_BUCKET, GPU_WIDTH_BUCKET = 96, 1280
# The fixed cost of a step, expressed as a number of trained weights.
STEP_OVERHEAD_WEIGHTS = 500_000


def _partition(specs: Sequence[ModelSpec], group_count: int) -> list[ModelGroup]:
    """Distribute ``specs`` over ``group_count`` groups, round-robin."""
    return [tuple(specs[start::group_count]) for start in range(group_count)]


def _find_connected_specs(specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
    """Return the connected components of the graph that links specs with the same layer and a common feature."""
    components: list[list[ModelSpec]] = []
    for spec in specs:
        linked, unlinked = [], []
        for component in components:
            shares_feature = any(set(other.features) & set(spec.features) for other in component)
            if shares_feature and component[0].layer == spec.layer:
                linked.append(component)
            else:
                unlinked.append(component)
        components = [*unlinked, [*chain(*linked), spec]]
    return components


def plan_probe_groups(workload: Workload, penalty_count: int) -> list[GroupPlan]:
    """Group the probes that have a feature in common, and so share Gram matrices, as far as memory allows."""
    ensemble_spec = workload.ensemble_spec
    fold_seeds = ensemble_spec.fold_seeds
    output_count = max(target.output_count for target in ensemble_spec.targets)
    plans = []
    for specs in _find_connected_specs(workload.specs):
        feature_slices = chain.from_iterable(map(ensemble_spec.get_feature_slices, specs))
        width = sum({feature_slice.feature.name: feature_slice.width for feature_slice in feature_slices}.values())
        elements_per_spec = output_count * (penalty_count + len(fold_seeds)) * (width + workload.row_count)
        max_group_size = max(1, MAX_GROUP_ELEMENTS // elements_per_spec)
        for group in _partition(specs, math.ceil(len(specs) / max_group_size)):
            plans.append(GroupPlan(group, (fold_seeds,), cost=len(group) * width))
    return plans


def plan_network_groups(
    workload: Workload, model: AffectModule, device: torch.device, process_count: int, max_epochs: int | None
) -> list[GroupPlan]:
    """Group the networks that have the same target and shape. The arguments are those of ``Backend.plan_groups``."""
    target_weights, max_elements, width_bucket = CPU_GROUP_WEIGHTS, MAX_GROUP_ELEMENTS, CPU_WIDTH_BUCKET
    if device.type == "cuda":
        gpu_bytes = get_min_gpu_memory(device)
        target_weights = gpu_bytes // GPU_BYTES_PER_GROUP_WEIGHT
        max_elements = gpu_bytes // GPU_BYTES_PER_GROUP_ELEMENT
        width_bucket = GPU_WIDTH_BUCKET

    ensemble_spec, architecture = workload.ensemble_spec, Architecture(model.hparams)
    specs_by_shape: dict[Hashable, list[ModelSpec]] = defaultdict(list)
    for spec in workload.specs:
        shape = architecture.get_grouping_key(ensemble_spec.get_feature_slices(spec), width_bucket)
        specs_by_shape[spec.target, shape].append(spec)
    weight_counts = {
        shape: max(architecture.estimate_parameter_count(ensemble_spec, spec) for spec in specs)
        for shape, specs in specs_by_shape.items()
    }
    fold_seed_count = len(ensemble_spec.fold_seeds)
    total_weights = fold_seed_count * sum(weight_counts[shape] * len(specs) for shape, specs in specs_by_shape.items())
    group_weights = min(target_weights, total_weights / process_count)
    epoch_limit = max_epochs if max_epochs and max_epochs > 0 else DEFAULT_MAX_EPOCHS

    plans = []
    for shape, specs in specs_by_shape.items():
        member_weights = weight_counts[shape]
        size_by_weights = math.ceil(group_weights / (member_weights * fold_seed_count))
        size_by_memory = max_elements // _count_elements_per_spec(workload, specs)
        group_count = math.ceil(len(specs) / max(1, min(size_by_weights, size_by_memory)))
        if 1 < group_count < 4 * process_count:
            # With few groups, a multiple of the process count keeps every process busy until the end.
            group_count = min(len(specs), process_count * math.ceil(group_count / process_count))

        epoch_spec = workload.epoch_specs[specs[0].target]
        decay_epochs = model.get_decay_epochs(epoch_spec, ensemble_spec.get_feature_slices(specs[0]), max_epochs)
        epoch_count = min(epoch_limit, decay_epochs or epoch_limit)
        fold_seeds_per_batch = max(1, MAX_OVERSIZE_FACTOR * target_weights // member_weights)
        fold_seed_batches = tuple(batched(ensemble_spec.fold_seeds, fold_seeds_per_batch))
        for group in _partition(specs, group_count):
            step_cost = member_weights * len(group) * fold_seed_count + STEP_OVERHEAD_WEIGHTS * len(fold_seed_batches)
            plans.append(GroupPlan(group, fold_seed_batches, step_cost * epoch_count * workload.training_row_count))
    return plans


def _count_elements_per_spec(workload: Workload, specs: Sequence[ModelSpec]) -> int:
    """Return the number of input and output elements that each of ``specs`` adds to its group."""
    ensemble_spec = workload.ensemble_spec
    column_indices = [ensemble_spec.get_column_indices(spec) for spec in specs]
    total_width = sum(feature.depth * feature.width for feature in ensemble_spec.features)
    reads_in_place = fits_in_memory(workload.row_count, total_width) and are_aligned_blocks(column_indices, total_width)
    copied_width = 0 if reads_in_place else max(map(len, column_indices))
    output_width = len(ensemble_spec.fold_seeds) * ensemble_spec.get_target(specs[0].target).output_count
    return workload.row_count * (copied_width + output_width)
