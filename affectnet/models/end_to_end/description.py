"""The resolved settings of an end-to-end fit, which a run's provenance stores for the methods section of its report."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from affectnet.data.feature_store import FeatureStore
from affectnet.data.sequences.dataset import RANDOM_ROWS_FACTOR, count_epoch_steps, encode_corpora
from affectnet.io.audio.decoding import SAMPLE_RATE
from affectnet.io.config.class_paths import serialize
from affectnet.models.end_to_end import optimization
from affectnet.models.end_to_end.heads import FROZEN_DROPOUT
from affectnet.models.end_to_end.network import EndToEndNetwork
from affectnet.models.end_to_end.objective import select_augmentation
from affectnet.models.end_to_end.pooling import CROSS_ATTENTION_HEAD_COUNT, CROSS_ATTENTION_WIDTH
from affectnet.models.end_to_end.trunk import TABLE_FRAME_WIDTH, TABLE_KERNEL_SIZE, PretrainedFrames


def describe_training(
    network: EndToEndNetwork, store: FeatureStore, settings: Mapping[str, Any], max_epochs: int | None
) -> dict[str, Any]:
    """Return the values that ``auto`` resolves to, and the constants of the architecture, as built-in types.

    Args:
        network: A member that reads all features of ``store``.
        store: The features and the folds of every training set.
        settings: The model's hyperparameters.
        max_epochs: The value of ``trainer.max_epochs``.
    """
    validated = store.validated_corpus
    step_counts = [
        count_epoch_steps(training_set, fold_seed)
        for training_set in store.training_sets.values()
        for fold_seed in training_set.spec.fold_seeds
    ]
    epoch_counts = {optimization.resolve_epoch_count(settings["epochs"], count, max_epochs) for count in step_counts}
    augmentation = select_augmentation(network, settings["augment"], validated.settings.augment)
    frame_encoders = network.trunk.encoders_by_name
    prior = {"prior": {"features": list(network.prior.stored["features"].values())}} if network.prior else {}
    return prior | {
        "encoders": {
            name: _describe_encoder(frames, settings)
            for name, frames in frame_encoders.items()
            if isinstance(frames, PretrainedFrames)
        },
        "frame_tables": [name for name in frame_encoders if name not in network.encoders],
        "epochs": sorted(epoch_counts),
        "augmentation": augmentation
        and serialize(asdict(augmentation) | {"probability": augmentation.effective_probability}),
        "masks_classes": bool(encode_corpora(store).max() > 0),
        "frozen_branch": FROZEN_DROPOUT
        | {
            "learning_rate": optimization.FROZEN_BRANCH_RATE_FACTOR * settings["learning_rate"],
            "batch_size_factor": RANDOM_ROWS_FACTOR,
        },
        "warmup_fraction": optimization.WARMUP_FRACTION,
        "max_gradient_norm": optimization.MAX_GRADIENT_NORM,
        "cross_attention": {"width": CROSS_ATTENTION_WIDTH, "heads": CROSS_ATTENTION_HEAD_COUNT},
        "table_convolution": {"width": TABLE_FRAME_WIDTH, "kernel_size": TABLE_KERNEL_SIZE},
    }


def _describe_encoder(frames: PretrainedFrames, settings: Mapping[str, Any]) -> dict[str, Any]:
    encoder = frames.encoder
    return {
        "trainable_blocks": encoder.block_count,
        "frozen_blocks": len(encoder.frozen_blocks),
        "layers": encoder.layer_count,
        "learning_rate": optimization.resolve_encoder_learning_rate(settings, encoder.width),
        "window_seconds": frames.max_length and frames.max_length / SAMPLE_RATE,
    }
