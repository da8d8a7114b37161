"""An estimate of the time and the disk space of end-to-end training, from timed passes over a few rows."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from rich.filesize import decimal

from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.dataset import count_epoch_steps, select_rows
from affectnet.errors import InputError
from affectnet.models.end_to_end.network import NetworkFactory
from affectnet.models.end_to_end.objective import select_augmentation
from affectnet.models.end_to_end.optimization import resolve_epoch_count
from affectnet.models.end_to_end.sequences import can_cache_frozen_layers, load_sequences
from affectnet.runtime.distributed import get_min_gpu_memory
from affectnet.runtime.fast_matmul import fast_matmul

# A CPU reaches its full speed on this many frames or tokens. A GPU is timed on a whole batch.
CPU_TRIAL_POSITIONS = 768
# All members stay on the device. The rest is for the pretrained weights, the optimizer and the activations.
MAX_WEIGHT_MEMORY_FRACTION = 0.4


class TrainingCost(NamedTuple):
    """The ``seconds`` on one device for all members, and the bytes of their trained weights."""

    seconds: float
    weight_bytes: int


def estimate_cost(
    store: FeatureStore, settings: Mapping[str, Any], device: torch.device, max_epochs: int | None
) -> TrainingCost:
    """Estimate the cost of training and evaluating one network for each fold seed of ``store.spec``."""
    validated, fold_seeds = store.validated_corpus, store.spec.fold_seeds
    factory = NetworkFactory(store.spec, validated.pipeline_config.features, settings)
    network = factory.create_network(fold_seeds[0]).to(device)
    weight_bytes = len(fold_seeds) * sum(tensor.nbytes for tensor in network.get_trained_state().values())
    if not network.max_lengths:
        return TrainingCost(0.0, weight_bytes)

    sequences = load_sequences(store, network, device)
    positions = sequences.position_counts
    # The trial batch has windows of about the median length, as little padding as a bucketed batch has.
    trial_size = validated.batch_size
    if device.type == "cpu":
        trial_size = min(trial_size, max(1, CPU_TRIAL_POSITIONS // int(np.median(positions))))
    windows = np.argsort(np.abs(positions - np.median(positions)), kind="stable")[:trial_size]
    batch = {name: inputs.to(device) for name, inputs in sequences.read_windows(windows).items()}

    def measure(run: Callable[[], object]) -> float:
        """Return the seconds for each position."""
        for _ in range(1 if device.type == "cpu" else 2):  # A GPU's first pass selects its kernels.
            start_time = time.perf_counter()
            with fast_matmul(device):
                run()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        return (time.perf_counter() - start_time) / positions[windows].sum()

    is_augmented = select_augmentation(network, settings["augment"], validated.settings.augment) is not None
    cached_inputs = [
        (encoder, batch[name].padded)
        for name, encoder in network.encoders.items()
        if can_cache_frozen_layers(encoder, is_augmented)
    ]
    with torch.no_grad():
        evaluation = measure(lambda: network.eval().embed(batch))
        frozen = measure(lambda: [encoder.encode_frozen(inputs) for encoder, inputs in cached_inputs])
    with torch.enable_grad():
        training = measure(lambda: torch.cat(list(network.train().embed(batch).values()), 1).sum().backward())

    row_positions = np.bincount(sequences.window_rows, positions)
    window_counts = np.diff(sequences.row_offsets)
    seconds = frozen * row_positions[validated.splits.development].sum()
    for fold_seed in fold_seeds:
        train_rows, val_rows, test_rows = (select_rows(store, fold_seed, split) for split in ("train", "val", "test"))
        epoch_count = resolve_epoch_count(settings["epochs"], count_epoch_steps(store, fold_seed), max_epochs)
        epoch_seconds = max(0, training - frozen) * (row_positions / window_counts)[train_rows].sum()
        epoch_seconds += max(0, evaluation - frozen) * row_positions[val_rows].sum()
        seconds += epoch_count * epoch_seconds + evaluation * row_positions[np.r_[val_rows, test_rows]].sum()
    return TrainingCost(float(seconds), weight_bytes)


def require_memory(cost: TrainingCost, device: torch.device) -> None:
    """Raise ``InputError`` if the finished members would leave too little memory to train the last one."""
    is_cuda = device.type == "cuda"
    total_bytes = get_min_gpu_memory(device) if is_cuda else psutil.virtual_memory().total
    if cost.weight_bytes > MAX_WEIGHT_MEMORY_FRACTION * total_bytes:
        raise InputError(
            f"The trained weights of all folds and seeds would take {decimal(cost.weight_bytes)}, over "
            f"{MAX_WEIGHT_MEMORY_FRACTION:.0%} of the {decimal(total_bytes)} of {device}. Lower data.folds, data.seeds "
            "or trainable_layers, or set model.lora_rank."
        )


def format_duration(seconds: float) -> str:
    """Format an estimate without false precision.

    >>> format_duration(20), format_duration(700), format_duration(8000)
    ('under a minute', 'about 12 min', 'about 2.2 hours')
    """
    if seconds < 60:
        return "under a minute"
    return f"about {seconds / 60:.0f} min" if seconds < 3600 else f"about {seconds / 3600:.1f} hours"
