"""Train a custom LightningModule on the DataLoaders of ``AffectData``, and cross-validate it.

Usage: python examples/custom_module.py MANIFEST TARGET

The manifest needs the columns audio and speaker, and TARGET must be a column of class labels.
"""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from affectnet import AffectData
from affectnet.data.datasets import Batch
from affectnet.features import OpenSmile


class EmotionClassifier(LightningModule):
    """A small MLP over the concatenated features."""

    def __init__(self, feature_widths: dict[str, int], target: str, class_count: int) -> None:
        super().__init__()
        self.feature_names, self.target = list(feature_widths), target
        width = sum(feature_widths.values())
        # The features are not standardised, so the first layer does that.
        self.network = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, class_count))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        inputs = torch.cat([features[name] for name in self.feature_names], dim=1)
        return self.network(inputs.nan_to_num())

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return cross_entropy(self(batch.features), batch.targets[self.target])

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_accuracy("val", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_accuracy("test", batch)

    def _log_accuracy(self, split: str, batch: Batch) -> None:
        is_correct = self(batch.features).argmax(dim=1) == batch.targets[self.target]
        self.log(f"{split}/accuracy", is_correct.float().mean(), batch_size=len(is_correct), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def cross_validate(data: AffectData, target: str, **trainer_options: Any) -> list[float]:
    """Train a classifier on each fold of ``data``, and return the test accuracies."""
    data.setup("fit")
    accuracies = []
    for fold_number in data.fold_numbers:
        fold_data = data.select_fold(fold_number)
        module = EmotionClassifier(data.feature_widths, target, len(data.classes[target]))
        trainer = Trainer(logger=False, enable_checkpointing=False, **trainer_options)
        trainer.fit(module, datamodule=fold_data)
        accuracies.append(trainer.test(module, datamodule=fold_data, verbose=False)[0]["test/accuracy"])
    return accuracies


if __name__ == "__main__":
    manifest_path, target_name = sys.argv[1:]
    seed_everything(0)
    datamodule = AffectData(manifest_path, targets=[target_name], features={"voice": OpenSmile()})
    fold_accuracies = cross_validate(datamodule, target_name, max_epochs=20)
    print("Test accuracy by fold:", ", ".join(f"{accuracy:.3f}" for accuracy in fold_accuracies))
