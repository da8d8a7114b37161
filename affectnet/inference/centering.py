"""Speaker and corpus normalisation at prediction time: that of ``data.center``, and that of ``--center speaker``."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from affectnet.data.centering import PRIOR_ROW_COUNT, GroupStatistics, assign_centering_groups
from affectnet.data.spec import CenteringStatistics
from affectnet.errors import InputError
from affectnet.inference.feature_batches import CENTERED_ON_COLUMN, FeatureBatch, FeatureSpool
from affectnet.inference.segmentation import Segment
from affectnet.inference.speakers.turns import encode_speakers
from affectnet.inference.trained_model import TrainedModel
from affectnet.io.manifest import Manifest
from affectnet.models.training_mean import create_speaker_centering

log = logging.getLogger(__name__)

# A smaller group retains over a third of its offset. The held-out residuals lack that error, so it gets no interval.
MIN_RELIABLE_GROUP_SIZE = 2 * PRIOR_ROW_COUNT
# The statistics of this many groups are in memory at a time.
MAX_BLOCK_GROUPS = 128
MAX_BATCH_ROWS = 256
SPEAKER_HINT = "Add a speaker column to the manifest, or set --speaker_pattern or --speakers."


class CenteringStage(NamedTuple):
    """One normalisation of all segments of a call.

    Attributes:
        statistics: The kind of group, and the training statistics of the feature matrix.
        embedding_means: The training mean [width] of each embedding to centre, by feature name.
        is_trained: Whether the model was trained with this normalisation. Otherwise a segment's offset is estimated
            from the other segments of its group, so that a group of one keeps the model's usual prediction.
    """

    statistics: CenteringStatistics
    embedding_means: Mapping[str, Tensor]
    is_trained: bool


def create_centering_stages(model: TrainedModel, center: str | None) -> list[CenteringStage]:
    """Return the model's ``data.center``, if it has one, followed by the normalisation that ``center`` adds."""
    if center not in {None, "speaker"}:
        raise InputError(f"center must be 'speaker' or None, got {center!r}.")
    ensemble, trained = model.ensemble, model.centering
    stages = [CenteringStage(trained, ensemble.get_training_means(), is_trained=True)] if trained else []
    if center is None or (trained and trained.by == center):
        return stages

    if not trained and ensemble.has_initial_embedding_means:
        log.warning(
            "The model predates affectnet 0.9.0, and may hold the mean of its embeddings from before fine-tuning. "
            "--center speaker then adds the same bias to every speaker's predictions. Run fit again to update it."
        )
    if not all(target.classes for target in model.spec.targets):
        log.warning("--center speaker removes each speaker's mean rating, so the prediction intervals are left empty.")
    statistics = create_speaker_centering(model.spec, ensemble.iter_input_scalings())
    return [*stages, CenteringStage(statistics, ensemble.get_training_means(), is_trained=False)]


def assign_segment_groups(manifest: Manifest, segments: Sequence[Segment], by: str) -> np.ndarray:
    """Return the centring group of each segment. The segments of a row without a speaker form one group."""
    if by == "speaker" and (speakers := encode_speakers(segments)) is not None:
        return speakers
    return assign_centering_groups(manifest, by)[[segment.row_index for segment in segments]]


def validate_speaker_groups(
    manifest: Manifest, segments: Sequence[Segment], segment_groups: np.ndarray, stage: CenteringStage
) -> None:
    """Warn about unknown speakers and small groups, and raise ``InputError`` if no row can be normalised."""
    group_sizes = np.bincount(segment_groups)[segment_groups]
    is_unknown = manifest.unknown_speaker_mask[[segment.row_index for segment in segments]]
    is_unknown &= np.array([segment.speaker is None for segment in segments], bool)
    single_count = np.sum(is_unknown & (group_sizes == 1))
    if stage.is_trained:
        row_count = len({segment.row_index for segment, unknown in zip(segments, is_unknown, strict=True) if unknown})
        if row_count and len(manifest.ids) > 1:
            log.warning(
                f"{row_count} rows have no speaker. The model subtracts each speaker's mean, which needs many clips of "
                f"each. {SPEAKER_HINT}"
            )
        return

    if single_count == len(segments) > 1:
        raise InputError(
            f"--center speaker needs speakers, but none of the {single_count} rows has one. {SPEAKER_HINT}"
        )
    if single_count:
        log.warning(f"{single_count} rows have no speaker, and are not normalised. {SPEAKER_HINT}")
    if recording_count := len(np.unique(segment_groups[is_unknown & (group_sizes > 1)])):
        log.warning(
            f"{recording_count} recordings have no speaker, so each is normalised as one speaker. If several people "
            "speak in a recording, set --speakers."
        )
    is_small = (group_sizes < MIN_RELIABLE_GROUP_SIZE) & ~(is_unknown & (group_sizes == 1))
    if small_count := len(np.unique(segment_groups[is_small])):
        log.warning(
            f"{small_count} speakers have fewer than {MIN_RELIABLE_GROUP_SIZE} utterances, and are only partly "
            f"normalised, or not at all with one. The column {CENTERED_ON_COLUMN} gives the number."
        )


def center_batches(
    batches: Iterable[FeatureBatch],
    segment_groups: np.ndarray,
    stage: CenteringStage,
    is_too_short: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Iterator[FeatureBatch]:
    """Subtract each group's offset from the segments of ``batches``, and yield them in new batches, by group.

    Args:
        batches: The features and the embeddings. The result also has ``CENTERED_ON_COLUMN``.
        segment_groups: The group index of every segment.
        stage: The normalisation.
        is_too_short: Maps the indices of extracted segments to the mask of those that get no prediction. Their
            features would bias the offsets, so each forms its own group, unless the model was trained with them.
    """
    with FeatureSpool(leading_names=stage.embedding_means) as spool:
        spool.write_batches(batches)
        train_mean = torch.cat([torch.tensor(stage.statistics.mean), *stage.embedding_means.values()])
        indices = spool.segment_indices
        groups = segment_groups[indices]
        if is_too_short and not stage.is_trained:
            groups = np.where(is_too_short(indices), -1 - indices, groups)
        groups = pd.factorize(groups)[0]
        for positions in pd.Series(groups).groupby(groups // MAX_BLOCK_GROUPS).indices.values():
            yield from _center_block(
                spool, np.asarray(positions), groups[positions] % MAX_BLOCK_GROUPS, train_mean, stage
            )


def _center_block(
    spool: FeatureSpool, positions: np.ndarray, groups: np.ndarray, train_mean: Tensor, stage: CenteringStage
) -> Iterator[FeatureBatch]:
    """Centre the rows at ``positions`` of ``spool``, which are all rows of their ``groups``, in two passes."""
    row_batches = np.split(np.arange(len(positions)), range(MAX_BATCH_ROWS, len(positions), MAX_BATCH_ROWS))
    width = len(train_mean)
    statistics = GroupStatistics.from_batches(
        ((rows, spool.read_rows(positions[rows])[:, :width]) for rows in row_batches),
        groups,
        stage.statistics.robust_columns,
    )
    offsets = statistics.compute_offsets(train_mean)
    for rows in row_batches:
        values = spool.read_rows(positions[rows])
        if stage.is_trained:
            offsets.subtract_(values[:, :width], rows)
        else:
            values[:, :width] -= statistics.compute_leave_one_out_offsets(values[:, :width], rows, train_mean)
        group_sizes = pd.array(offsets.get_group_sizes(rows), "Int64")
        yield spool.create_batch(positions[rows], values, **{CENTERED_ON_COLUMN: group_sizes})
