"""The windows and the batch samplers of an end-to-end model."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from affectnet.data.sequences import samplers
from affectnet.data.sequences.loading import load_frames
from affectnet.data.sequences.samplers import BucketBatchSampler, SortedBatchSampler
from affectnet.data.sequences.sources import SequenceSet, SequenceSource
from affectnet.data.spec import FoldSeed

FOLD_SEED = FoldSeed(0, 1, 0)
LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=60)


def make_source(lengths, max_length=None, directory=None):
    """Return a source in which position p of row r has the value 1000 r + p. The rows arrive in reverse order."""
    rows = reversed([(row, 1000 * row + np.arange(length)) for row, length in enumerate(lengths)])
    return SequenceSource.from_rows("frames", lengths, rows, max_length, directory=directory)


def make_sequences(lengths, max_length=None):
    return SequenceSet({"a": make_source(lengths, max_length)}, len(lengths))


def create_rank_samplers(world_size, sampler_class, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samplers, "get_world_size", lambda: world_size)
        rank_samplers = []
        for rank in range(world_size):
            patch.setattr(samplers, "get_rank", lambda rank=rank: rank)
            rank_samplers.append(sampler_class(*arguments))
    return rank_samplers


def list_batches(sampler, epoch):
    sampler.set_epoch(epoch)
    batches = [batch.tolist() for batch in sampler]
    assert len(batches) == len(sampler)
    return batches


@given(LENGTHS, st.integers(1, 30), st.booleans())
def test_windows_split_each_row_evenly(tmp_path_factory, lengths, max_length, is_on_disk):
    source = make_source(lengths, max_length, tmp_path_factory.getbasetemp() if is_on_disk else None)
    for row, length in enumerate(lengths):
        values, window_lengths = source.read_windows(np.arange(*source.row_offsets[row : row + 2])).padded
        expected = np.array_split(1000 * row + np.arange(length), -(-length // max_length))
        assert window_lengths == list(map(len, expected))
        assert_array_equal(values, [np.pad(window, (0, len(expected[0]) - len(window))) for window in expected])


def test_feature_with_fewer_windows_repeats_them_in_order():
    sequences = SequenceSet({"long": make_source([8, 1], 2), "short": make_source([2, 3], 1)}, 2)
    assert sequences.window_rows.tolist() == [0, 0, 0, 0, 1, 1, 1]
    batch = sequences.read_windows(sequences.get_window_indices(np.array([0, 1])))
    assert batch["long"].padded.values[:, 0].tolist() == [0, 2, 4, 6, 1000, 1000, 1000]
    assert batch["short"].padded.values[:, 0].tolist() == [0, 0, 1, 1, 1000, 1001, 1002]


def test_row_without_frames_becomes_one_missing_frame():
    source = load_frames([np.empty((0, 2), np.float32), np.ones((2, 2), np.float32)], None)
    values, lengths = source.read_windows(np.arange(2)).padded
    assert lengths == [1, 2]
    torch.testing.assert_close(values[:, 0], torch.tensor([[torch.nan] * 2, [1.0] * 2]), equal_nan=True)


@given(LENGTHS, st.integers(1, 12), st.integers(0, 5))
def test_epoch_has_one_window_of_each_training_row(lengths, batch_size, epoch):
    sequences, rows = make_sequences(lengths, 8), np.arange(0, len(lengths), 2)
    batches = list_batches(BucketBatchSampler(sequences, rows, batch_size, FOLD_SEED), epoch)
    assert sorted(sequences.window_rows[np.concatenate(batches)]) == rows.tolist()
    assert max(map(len, batches)) <= batch_size


@given(LENGTHS, st.integers(1, 12), st.integers(2, 4))
def test_ranks_share_the_batches_of_a_single_process(lengths, batch_size, world_size):
    arguments = make_sequences(lengths, 8), np.arange(len(lengths)), batch_size, FOLD_SEED
    shards = [list_batches(sampler, 1) for sampler in create_rank_samplers(world_size, BucketBatchSampler, *arguments)]
    for batch, *rank_batches in zip(list_batches(BucketBatchSampler(*arguments), 1), *shards, strict=True):
        assert all(rank_batches)
        windows = np.concatenate(rank_batches).tolist()
        assert set(windows) == set(batch)
        assert len(windows) == max(len(batch), world_size)


def test_batches_vary_by_epoch_and_seed_and_reach_every_window():
    sequences, rows = make_sequences([20] * 40, 8), np.arange(40)
    sampler = BucketBatchSampler(sequences, rows, 8, FOLD_SEED)
    epochs = [list_batches(sampler, epoch) for epoch in range(25)]
    assert epochs[3] == list_batches(sampler, 3) != epochs[4]
    assert epochs[3] != list_batches(BucketBatchSampler(sequences, rows, 8, FoldSeed(0, 1, 1)), 3)
    assert len(np.unique(epochs)) == 120


def test_buckets_remove_most_padding():
    lengths = np.random.default_rng(0).integers(10, 200, 1024)
    batches = list_batches(BucketBatchSampler(make_sequences(lengths), np.arange(1024), 16, FOLD_SEED), 0)
    longest = lengths[batches].max(1)
    assert 16 * longest.sum() < 1.1 * lengths.sum()  # Random batches have a ratio of 1.8.
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("levels", "expected"),
    [([0], [0.45, 0.05, 0.25, 0.125, 0.125]), ([1], None), ([0, 1], [0.25, 0.25, 1 / 6, 1 / 6, 1 / 6])],
    ids=["corpus", "class", "both"],
)
def test_balanced_batches_have_equal_shares_even_if_length_follows_the_stratum(levels, expected):
    cells, counts = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [1, 2]]), [720, 80, 80, 40, 40]
    cell_indices = np.repeat(np.arange(5), counts)
    lengths = 20 * cell_indices + np.random.default_rng(0).integers(1, 20, 960)
    strata = cells[cell_indices][:, levels]
    sampler = BucketBatchSampler(make_sequences(lengths), np.arange(960), 24, FOLD_SEED, strata)
    batches = np.array(list_batches(sampler, 0))
    if expected:
        assert_allclose(np.bincount(cell_indices[batches.ravel()]) / 960, expected, atol=0.025)
    shares = pd.get_dummies(strata[batches.ravel(), 0]).to_numpy().reshape(*batches.shape, -1).mean(1)
    assert_allclose(shares.mean(0), 1 / shares.shape[1], atol=0.002)
    assert_allclose(shares, 1 / shares.shape[1], atol=0.13)
    assert set(np.flatnonzero(cell_indices == 4)) <= set(batches.ravel())


@given(LENGTHS, st.integers(1, 100), st.integers(1, 4))
def test_evaluation_batches_cover_all_windows_within_the_position_limit(lengths, max_positions, world_size):
    sequences = make_sequences(lengths, 16)
    windows = sequences.get_window_indices(np.arange(0, len(lengths), 2))
    rank_samplers = create_rank_samplers(world_size, SortedBatchSampler, sequences, windows, max_positions)
    shards = [list_batches(sampler, 0) for sampler in rank_samplers]
    assert len(set(map(len, shards))) == 1
    batches = {tuple(batch) for shard in shards for batch in shard}
    assert sorted(window for batch in batches for window in batch) == windows.tolist()
    for batch in batches:
        assert len(batch) == 1 or sequences.read_windows(np.array(batch))["a"].padded.values.numel() <= max_positions
