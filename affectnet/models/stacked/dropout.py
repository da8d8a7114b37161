"""Dropout whose masks depend only on a member's fold and seed, and on the training step."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from affectnet.data.spec import DROPOUT_STREAM, FoldSeed
from affectnet.runtime.distributed import BatchShard
from affectnet.runtime.tensors import move_to_device

# The feature width at which the input dropout rate is halved. Narrow features have few redundant columns.
HALF_RATE_WIDTH = 32


class SeededDropout:
    """The dropout of one training step.

    Members with the same fold and seed get the same masks, regardless of their model group and the number of devices.

    Args:
        rates: The dropout rate of hidden units: one value for all models of the group, or one per model.
        input_rates: The dropout rate of input columns, in the same form.
        fold_seeds: The fold and seed of each member of a model.
        epoch: The index of the epoch.
        batch_index: The index of the batch within the epoch.
        shard: This rank's rows of the batch.
    """

    def __init__(
        self,
        rates: Sequence[float],
        input_rates: Sequence[float],
        fold_seeds: Sequence[FoldSeed],
        epoch: int,
        batch_index: int,
        shard: BatchShard,
    ) -> None:
        self._rates = rates
        self._input_rates = input_rates
        self._entropies = [fold_seed.get_entropy(DROPOUT_STREAM, epoch, batch_index) for fold_seed in fold_seeds]
        self._shard = shard
        self._seed_counter = 0

    @cached_property
    def _bit_generators(self) -> list[np.random.SFC64]:
        return [np.random.SFC64(entropy) for entropy in self._entropies]

    def generate_seeds(self) -> list[int]:
        """Return a new seed per fold and seed, for the random operations of a custom module."""
        self._seed_counter += 1
        # The hash of a tuple of integers does not depend on PYTHONHASHSEED.
        return [hash((*entropy, self._seed_counter)) for entropy in self._entropies]

    def drop_units(self, activations: Tensor) -> Tensor:
        """Apply dropout to hidden ``activations`` ``[members, local rows, width]``."""
        return self._apply_masks(activations, self._rates, is_row_major=False)

    def drop_inputs(self, inputs: Tensor) -> Tensor:
        """Apply dropout to one feature's ``inputs`` ``[members, local rows, width]``."""
        width = inputs.shape[2]
        rates = [rate * width / (width + HALF_RATE_WIDTH) for rate in self._input_rates]
        return self._apply_masks(inputs, rates, is_row_major=True)

    def _apply_masks(self, inputs: Tensor, rates: Sequence[float], is_row_major: bool) -> Tensor:
        """Multiply ``inputs`` by masks in the same memory layout, as mixed layouts are several times slower."""
        if not any((*self._rates, *self._input_rates)):
            return inputs
        fold_seed_count, width, row_count = len(self._entropies), inputs.shape[2], self._shard.total
        # Splitting each 64-bit number into four 16-bit numbers is many times faster than torch's generator.
        word_count = math.ceil(width * row_count / 4)
        random_words = np.stack([generator.random_raw(word_count) for generator in self._bit_generators])
        # The generators advance even at rate 0, so that later masks do not depend on the other models' rates.
        if not any(rates):
            return inputs

        random_numbers = random_words.view(np.uint16)[:, : width * row_count]
        mask_shape = (fold_seed_count, row_count, width) if is_row_major else (fold_seed_count, width, row_count)
        masks_by_rate = {}
        for rate in set(rates):
            keep_mask = torch.from_numpy((random_numbers >= int(rate * 2**16)).view(np.uint8))
            scaled_mask = move_to_device(keep_mask, inputs.device).to(inputs.dtype).mul_(1 / (1 - rate))
            masks_by_rate[rate] = scaled_mask.view(mask_shape)
        if len(masks_by_rate) > 1:
            masks = torch.stack([masks_by_rate[rate] for rate in rates])
        else:
            masks = masks_by_rate[rates[0]][None]

        masks = masks if is_row_major else masks.mT
        local_masks = self._shard.select_local_rows(masks.flatten(0, 1)).unflatten(0, (-1, fold_seed_count))
        return (inputs.unflatten(0, (-1, fold_seed_count)) * local_masks).flatten(0, 1)
