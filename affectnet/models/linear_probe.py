"""The linear probe, a model with a closed-form solution."""

from collections.abc import Mapping
from typing import Any, cast, override

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer

from affectnet.errors import InputError
from affectnet.features import Feature
from affectnet.io.config.arguments import get_parameter_names
from affectnet.models.base import GroupBatches, StackedModel
from affectnet.models.settings import normalize_settings

PENALTIES_KEY = "chosen_penalties"
MIN_PENALTY = 1e-6
# For evaluation, prediction and export, a probe is this network: one linear layer on standardised features.
PROBE_NETWORK_SETTINGS: dict[str, Any] = {
    "fusion": "concatenate",
    "head": "linear",
    "hidden": [],
    "projection_width": 1,
    "modality_weights": False,
    "batch_norm": False,
    "robust_scaling": False,
    "standardize": "all",
    "standardize_targets": False,
    "loss": "mse",
}


class LinearProbe(StackedModel):
    """A ridge regression on the standardised features, solved in closed form for each target and fold.

    Args:
        penalties: The candidate L2 penalties, from which each model selects one on its validation rows. The penalty on
            a feature's weights is multiplied by its number of columns, so that wide features do not dominate.
        spread_ratings: Scale the predictions to the standard deviation of the training ratings, which favours CCC.
            false returns the unscaled ridge predictions, which have a lower RMSE.
        calibrate: Convert the class scores to probabilities that are calibrated on the validation rows. false uses
            them as logits, and ignores class_weights.
        class_weights: Weight each class by its training count raised to minus this power. true means 1.
        clip_ratings: Clip each model's predictions to the range of its training ratings.
        select_ratings_by: The metric by which a study ranks models of ratings: ccc, pearson, rmse, or a custom metric.
        select_classes_by: The same for classes: wf1, uar, macro_f1, accuracy, or a custom metric.
        metrics: Custom metrics, as for AffectModel.
        consistency: The weight of a penalty on the squared difference between the scores of each augmented copy and
            of its original. About 1 makes the model less sensitive to the transforms. It needs data.augment.copies.
    """

    NAME = "LinearProbe"

    def __init__(
        self,
        penalties: list[float] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0],
        spread_ratings: bool = True,
        calibrate: bool = True,
        class_weights: bool | float = 0.25,
        clip_ratings: bool = True,
        select_ratings_by: str = "ccc",
        select_classes_by: str = "wf1",
        metrics: dict = {},
        consistency: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="metrics", logger=False)
        self.automatic_optimization = False
        arguments = locals()
        self._reset({name: arguments[name] for name in self.CONFIG_KEYS})

    @override
    def _validate_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        try:
            penalties = sorted(set(torch.tensor(settings["penalties"], dtype=torch.float64).flatten().tolist()))
        except (TypeError, ValueError, RuntimeError):
            penalties = []
        if not penalties or not all(MIN_PENALTY <= penalty < torch.inf for penalty in penalties):
            raise InputError(
                f"model.penalties must be a list of finite numbers, each at least 1e-6, got {settings['penalties']!r}."
            )
        normalized = normalize_settings(LinearProbe, {**settings, "penalties": penalties}, PROBE_NETWORK_SETTINGS)
        if not 0 <= normalized["consistency"] < torch.inf:
            raise InputError(f"model.consistency must be finite and at least 0, got {settings['consistency']!r}.")
        return normalized

    @override
    def _reset(self, settings: Mapping[str, Any]) -> None:
        super()._reset(settings)
        self.hparams.update(PROBE_NETWORK_SETTINGS)
        self._selected_penalties: dict[str, list[float]] = {}

    @property
    @override
    def validation_selections(self) -> dict[str, dict[str, list[float]]]:
        return {"penalties": self._selected_penalties}

    @override
    def configure_optimizers(self) -> None:
        """Return no optimizer, because ``on_fit_start`` solves for the weights."""

    @override
    @torch.no_grad()
    def on_fit_start(self) -> None:
        from affectnet.models.probe_solver import fit_probes

        super().on_fit_start()
        model_specs = [model_group[0] for model_group in self.ensemble_spec.model_groups]
        with torch.autocast(self.device.type, enabled=False):
            fold_probes = list(fit_probes(self.datamodule.feature_store, model_specs, self.hparams, self.device))
        for network in self.networks:
            probes = [probes_by_target[network.target.name] for probes_by_target in fold_probes]
            network.head.get_parameter("weight").copy_(torch.cat([probe.weight for probe in probes]))
            network.head.get_parameter("bias").copy_(torch.cat([probe.bias for probe in probes]))
            self._selected_penalties[network.target.name] = [probe.penalties.item() for probe in probes]

    @override
    def training_step(self, batches: GroupBatches, batch_idx: int) -> None:
        """Take one empty step and stop, because ``ModelCheckpoint`` saves nothing while ``global_step`` is 0."""
        cast(LightningOptimizer, self.optimizers()).step()
        self.trainer.should_stop = True

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[PENALTIES_KEY] = self._selected_penalties

    @override
    def _restore_networks(self, checkpoint: dict[str, Any], features: Mapping[str, Feature] | None) -> None:
        super()._restore_networks(checkpoint, features)
        self._selected_penalties = checkpoint[PENALTIES_KEY]


LinearProbe.CONFIG_KEYS = get_parameter_names(LinearProbe)
