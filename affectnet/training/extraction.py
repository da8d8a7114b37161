"""``extract``."""

import logging
from pathlib import Path
from typing import Any, Literal

from affectnet.data.datamodule import AffectData
from affectnet.data.sources import fill_cache
from affectnet.features.pipeline.export import FeatureExporter
from affectnet.io.config.arguments import coerce_argument
from affectnet.runtime.distributed import run_on_all_ranks
from affectnet.training.experiment import Experiment
from affectnet.training.trainer import command_context, create_trainer, run_on_devices

log = logging.getLogger(__name__)


@command_context()
def extract(
    data: AffectData,
    *,
    out: str | Path | None = None,
    format: Literal["parquet", "csv"] = "parquet",
    overwrite: bool = False,
    trainer: dict[str, Any] | None = None,
) -> list[Path]:
    """Fill the cache with every row's features, and optionally export them as tables.

    Args:
        data: The corpus and its features. It needs no targets.
        out: A directory to export the features and the derived columns to.
        format: The file format of the exported tables.
        overwrite: Replace existing files in ``out``.
        trainer: Arguments for Lightning's Trainer, which selects the devices.

    Returns:
        The paths of the exported files.
    """
    experiment = Experiment.from_options(data, None, {"trainer": trainer})
    device_trainer = create_trainer(experiment.trainer | {"logger": False})
    corpus = experiment.data.validate_corpus("extract")
    exporter = None
    if out:
        file_format = coerce_argument(extract, "format", format, "")
        exporter = FeatureExporter(corpus.pipeline, Path(out).expanduser(), file_format)
        if device_trainer.is_global_zero:
            exporter.validate_outputs(overwrite)

    def extract_on_rank() -> list[Path]:
        device = device_trainer.strategy.root_device
        features = corpus.pipeline.prepare_features(device)
        fill_cache(features, device)
        if exporter or not features:  # Otherwise only the derived columns that a feature reads are needed.
            for derivation in corpus.pipeline.derivations.values():
                derivation.fill_cache(device)
        log.info("The results for all %d rows are cached in %s.", len(corpus.manifest.ids), corpus.cache.path)

        def export_on_rank_zero() -> list[Path]:
            return exporter.write(features, device) if exporter and device_trainer.is_global_zero else []

        return run_on_all_ranks(export_on_rank_zero)[0]

    return run_on_devices(device_trainer, extract_on_rank)
