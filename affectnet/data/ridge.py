"""Ridge regression for many feature subsets and many penalties, from one set of inner products.

The inputs and targets must be centred. A *block* is the columns of one feature, and a *subset* is a tuple of blocks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

# The maximum numbers of values in one batch of linear systems, and in all cached kernel matrices.
MAX_SYSTEM_VALUES, MAX_CACHED_KERNEL_VALUES = 1 << 22, 1 << 26

type Subset = tuple[int, ...]
# Returns a new iterable over chunks of the training rows: inputs [rows, columns] and targets [rows, outputs].
type ChunkReader = Callable[[], Iterable[tuple[Tensor, Tensor]]]


def solve_ridge(
    read_chunks: ChunkReader, row_count: int, widths: Sequence[int], subsets: Sequence[Subset], alphas: Tensor
) -> Tensor:
    r"""Fit a ridge regression for each subset and penalty.

    For the blocks b of a subset, the weights minimise

    .. math:: \|Y - \sum_b X_b W_b\|^2 + \sum_b \alpha_b \|W_b\|^2

    Args:
        read_chunks: The reader of the training rows.
        row_count: The number of training rows. Subsets with more columns are solved in the dual form.
        widths: The number of columns of each block.
        subsets: The block indices of each subset.
        alphas: The penalties [penalties, blocks].

    Returns:
        The weights [penalties, columns, subsets, outputs], which are 0 outside each subset.

    >>> chunk = torch.tensor([[1.0, 2.0], [-1.0, -2.0]]), torch.tensor([[3.0], [-3.0]])
    >>> solve_ridge(lambda: [chunk], 2, [1, 1], [(0,), (1,)], torch.tensor([[1.0, 4.0]]))[0, :, :, 0].round()
    tensor([[2., 0.],
            [0., 1.]])
    """
    blocks = [slice(start, stop) for start, stop in pairwise([0, *accumulate(widths)])]
    is_wide = [sum(widths[block] for block in subset) > row_count for subset in subsets]
    if not any(is_wide):
        return _solve_primal(read_chunks, blocks, subsets, alphas)
    if all(is_wide):
        return _solve_dual(read_chunks, blocks, subsets, alphas)
    primal_indices = [index for index in range(len(subsets)) if not is_wide[index]]
    dual_indices = [index for index in range(len(subsets)) if is_wide[index]]
    primal_weights = _solve_primal(read_chunks, blocks, [subsets[index] for index in primal_indices], alphas)
    weights = primal_weights.new_zeros(*primal_weights.shape[:2], len(subsets), primal_weights.shape[3])
    weights[:, :, primal_indices] = primal_weights
    weights[:, :, dual_indices] = _solve_dual(read_chunks, blocks, [subsets[index] for index in dual_indices], alphas)
    return weights


def clip_row_norms(scores: Tensor) -> Tensor:
    """Clip the norm of each row of the centred ``scores`` [..., rows, outputs] to twice the 95th percentile."""
    norms = torch.linalg.vector_norm(scores, dim=-1, keepdim=True)
    max_norm = 2 * norms.kthvalue(max(1, int(0.95 * scores.shape[-2])), dim=-2, keepdim=True).values
    return scores * torch.where((norms > max_norm) & (max_norm > 0), max_norm / norms, 1)


def compute_correlation(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the correlation [...] of ``predictions`` [..., rows, outputs] with ``targets`` [rows, outputs].

    It is pooled over the outputs, invariant to the shrinkage of a penalty, and 0 if either argument is constant.
    """
    predictions, targets = predictions - predictions.mean(-2, keepdim=True), targets - targets.mean(0)
    norm_product = torch.linalg.vector_norm(predictions, dim=(-2, -1)) * torch.linalg.vector_norm(targets)
    return torch.where(norm_product > 0, (predictions * targets).sum((-2, -1)) / norm_product, 0)


def _solve_primal(read_chunks: ChunkReader, blocks: list[slice], subsets: Sequence[Subset], alphas: Tensor) -> Tensor:
    """Solve the normal equations, from the Gram matrix of the blocks that ``subsets`` use."""
    block_widths = [block.stop - block.start for block in blocks]
    # The widest blocks come first, so that the most subsets share their factorisation.
    used_blocks = sorted({block for subset in subsets for block in subset}, key=lambda block: -block_widths[block])
    widths = {block: block_widths[block] for block in used_blocks}
    columns = torch.cat([torch.arange(blocks[block].start, blocks[block].stop) for block in used_blocks])
    columns = columns.to(alphas.device)
    gram, cross_products = alphas.new_zeros(len(columns), len(columns)), alphas.new_zeros(())
    for inputs, targets in read_chunks():
        used_inputs = inputs if len(blocks) == 1 else inputs.index_select(1, columns)
        gram.addmm_(used_inputs.T, used_inputs)
        cross_products = cross_products + used_inputs.T @ targets
    diagonals = alphas[:, [block for block in used_blocks for _ in range(widths[block])]]
    weights = alphas.new_zeros(len(alphas), blocks[-1].stop, len(subsets), cross_products.shape[1])
    for penalties in _batch_penalties(len(alphas), len(columns)):
        system = gram.repeat(len(diagonals[penalties]), 1, 1)
        system.diagonal(dim1=1, dim2=2).add_(diagonals[penalties])
        rhs = cross_products.expand(len(system), -1, -1)
        weights[penalties, columns] = _solve_block_cholesky(system, rhs, widths, subsets)
    return weights


def _solve_block_cholesky(system: Tensor, rhs: Tensor, widths: dict[int, int], subsets: Sequence[Subset]) -> Tensor:
    """Solve each subset's subsystem by a recursive block Cholesky factorisation, shared among common leading blocks.

    Args:
        system: The regularised Gram matrices [penalties, columns, columns].
        rhs: The right-hand sides [penalties, columns, outputs].
        widths: The width of each block of ``system``, in order.
        subsets: The subsets to solve. Their blocks that are not in ``widths`` have been eliminated already.

    Returns:
        The weights [penalties, columns, subsets, outputs].
    """
    weights = rhs.new_zeros(*rhs.shape[:2], len(subsets), rhs.shape[2])
    start, remaining_widths, unsolved = 0, dict(widths), set(range(len(subsets)))
    for block, width in widths.items():
        pivot, trailing = slice(start, start + width), slice(start + width, None)
        start += remaining_widths.pop(block)
        indices = sorted(index for index in unsolved if block in subsets[index])
        if not indices:
            continue
        unsolved.difference_update(indices)
        pivot_subsets = [subsets[index] for index in indices]
        factor = torch.linalg.cholesky(system[:, pivot, pivot])
        forward_solution = torch.linalg.solve_triangular(factor, rhs[:, pivot], upper=False)
        backward_rhs = forward_solution.repeat(1, 1, len(indices))
        if any(remaining_widths.keys() & set(subset) for subset in pivot_subsets):
            off_diagonal = torch.linalg.solve_triangular(factor, system[:, pivot, trailing], upper=False)
            schur_complement = torch.baddbmm(system[:, trailing, trailing], off_diagonal.mT, off_diagonal, alpha=-1)
            trailing_rhs = rhs[:, trailing] - off_diagonal.mT @ forward_solution
            trailing_weights = _solve_block_cholesky(schur_complement, trailing_rhs, remaining_widths, pivot_subsets)
            weights[:, trailing, indices] = trailing_weights
            backward_rhs -= off_diagonal @ trailing_weights.flatten(2)
        pivot_weights = torch.linalg.solve_triangular(factor.mT, backward_rhs, upper=True)
        weights[:, pivot, indices] = pivot_weights.unflatten(2, (len(indices), -1))
    return weights


def _solve_dual(read_chunks: ChunkReader, blocks: list[slice], subsets: Sequence[Subset], alphas: Tensor) -> Tensor:
    """Solve the dual form, from the linear kernel matrix [rows, rows] of each block."""
    inputs, targets = (torch.cat(chunks) for chunks in zip(*read_chunks(), strict=True))

    @lru_cache(max(1, MAX_CACHED_KERNEL_VALUES // len(inputs) ** 2))
    def compute_kernel(block: int) -> Tensor:
        return inputs[:, blocks[block]] @ inputs[:, blocks[block]].T

    weights = alphas.new_zeros(len(alphas), inputs.shape[1], len(subsets), targets.shape[1])
    for index, subset in enumerate(subsets):
        for penalties in _batch_penalties(len(alphas), len(inputs)):
            system = compute_kernel(subset[0]) / alphas[penalties, subset[0], None, None]
            for block in subset[1:]:
                system.addcdiv_(compute_kernel(block), alphas[penalties, block, None, None])
            system.diagonal(dim1=1, dim2=2).add_(1)
            factor = torch.linalg.cholesky(system)
            forward_solution = torch.linalg.solve_triangular(factor, targets.expand(len(factor), -1, -1), upper=False)
            dual_weights = torch.linalg.solve_triangular(factor.mT, forward_solution, upper=True)
            for block in subset:
                products = (dual_weights.mT @ inputs[:, blocks[block]]).mT
                weights[penalties, blocks[block], index] = products / alphas[penalties, block, None, None]
    return weights


def _batch_penalties(penalty_count: int, system_size: int) -> Iterator[slice]:
    """Yield slices of the penalties whose systems together have at most ``MAX_SYSTEM_VALUES`` values."""
    batch_size = max(1, MAX_SYSTEM_VALUES // system_size**2)
    return (slice(start, start + batch_size) for start in range(0, penalty_count, batch_size))
