"""The sequences that a network reads from a ``FeatureStore``, and the cache of its frozen layers."""

import logging

import numpy as np
import torch
from rich.filesize import decimal

from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.loading import load_source
from affectnet.data.sequences.samplers import split_by_length
from affectnet.data.sequences.sources import SequenceSet, SequenceSource, allocate_values, compute_offsets
from affectnet.features.encoder import Encoder
from affectnet.models.end_to_end.encoders import TrainableEncoder
from affectnet.models.end_to_end.network import EndToEndNetwork, MemberNetwork
from affectnet.runtime.fast_matmul import fast_matmul
from affectnet.runtime.inference import InferenceRuntime
from affectnet.runtime.progress import create_progress_bar

log = logging.getLogger(__name__)


def load_sequences(store: FeatureStore, network: MemberNetwork, device: torch.device) -> SequenceSet:
    """Return the sequences of all manifest rows. Each is loaded once for all the members that share ``store``."""
    validated, sources = store.validated_corpus, {}
    for name, max_length in network.max_lengths.items():
        if (name, max_length) not in store.sequence_sources:
            inputs, directory = validated.corpus.inputs, validated.cache.path.parent
            source = load_source(name, store.pipeline, inputs, max_length, device, directory)
            store.sequence_sources[name, max_length] = source
        sources[name] = store.sequence_sources[name, max_length]
    return SequenceSet(sources, len(validated.manifest.ids))


def can_cache_frozen_layers(encoder: TrainableEncoder, is_augmented: bool) -> bool:
    """Return whether ``encoder`` has frozen blocks whose input is the same in every epoch."""
    # Below the first block, recomputing is as fast as reading. Only speech encoders have max_samples.
    return bool(encoder.frozen_blocks) and not (is_augmented and encoder.max_samples)


def cache_frozen_layers(
    store: FeatureStore, network: EndToEndNetwork, sequences: SequenceSet, is_augmented: bool, device: torch.device
) -> SequenceSet:
    """Return ``sequences`` with the output of each encoder's frozen blocks in place of its input, where that is valid.

    Args:
        store: The features. It keeps the cached layers for the other members.
        network: The member whose encoders run.
        sequences: The inputs of the encoders.
        is_augmented: Whether the waveforms differ in each epoch.
        device: The device of ``network``.
    """
    sources, validated = dict(sequences.sources), store.validated_corpus
    # Only a fit in mixed precision rounds the cache. float16 would overflow on the activations of some models.
    dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
    for name, encoder in network.encoders.items():
        source, feature = sources[name], store.pipeline.config.features[name]
        assert isinstance(feature, Encoder)
        if not can_cache_frozen_layers(encoder, is_augmented):
            continue
        # Only the rows that are trained or validated on are stored. The others get one position, which is never read.
        window_rows = np.repeat(np.arange(len(source.row_offsets) - 1), np.diff(source.row_offsets))
        is_stored = np.isin(window_rows, validated.splits.development)
        lengths = np.where(is_stored, [encoder.count_positions(length) for length in source.lengths.tolist()], 1)
        shape = (int(lengths.sum()), encoder.frozen_layer_count, encoder.width)
        byte_count = int(np.prod(shape)) * dtype.itemsize
        if byte_count > feature.max_frames_gb * 1e9:
            message = "The frozen layers of %r are recomputed in each epoch: their %s exceed its max_frames_gb."
            log.info(message, name, decimal(byte_count))
            continue

        key = name, network.max_lengths[name], dtype
        cached = store.sequence_sources.pop(key, None)
        if cached is None or not np.array_equal(cached.lengths, lengths):  # A cross-corpus study changes the rows.
            values = allocate_values(shape, dtype, validated.cache.path.parent)
            cached = SequenceSource(
                "hidden_states", values, compute_offsets(lengths), source.row_offsets, source.starts
            )
            _encode_windows(encoder, source, np.flatnonzero(is_stored), cached, device)
        sources[name] = store.sequence_sources[key] = cached
    return SequenceSet(sources, len(validated.manifest.ids))


def _encode_windows(
    encoder: TrainableEncoder, source: SequenceSource, windows: np.ndarray, output: SequenceSource, device: torch.device
) -> None:
    """Run the frozen layers of ``encoder`` on ``windows`` of ``source``, and write them to ``output``."""
    max_positions = InferenceRuntime(device).positions_per_batch
    with create_progress_bar("Caching frozen layers", len(windows), "row") as progress_bar, fast_matmul(device):
        for indices in split_by_length(windows, source.position_counts[windows], max_positions):
            frozen = encoder.encode_frozen(source.read_windows(indices).to(device).padded)
            values = frozen.values.to(output.values.dtype).cpu()
            for index, window, length in zip(indices.tolist(), values, frozen.lengths, strict=True):
                output.get_window(index).copy_(window[:length])
            progress_bar.update(len(indices))
