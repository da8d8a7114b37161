"""A member of a stacked network, against an equivalent torch.nn model and against itself in another stack."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import make_rows
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from python_api import QUIET_TRAINER_OPTIONS, create_data, fit_with_trainer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from affectnet import AffectData, AffectModel
from affectnet.data.spec import FoldSeed
from affectnet.data.stacked_batches import sample_training_indices
from affectnet.features import Columns
from affectnet.models.stacked.dropout import SeededDropout
from affectnet.models.stacked.layers import StackedBlock
from affectnet.runtime.distributed import BatchShard

EPOCH_COUNT = 3
DECAY_EPOCHS = 4
MEMBER = 3
# The settings that ReferenceModel implements.
REFERENCE_SETTINGS = {
    "projection_width": 16,
    "hidden": [12, 8],
    "dropout": 0,
    "input_dropout": 0,
    "robust_scaling": False,
    "weight_decay": 0,
    "learning_rate": 1e-3,
    "decay_epochs": DECAY_EPOCHS,
}


def extract_linear(stacked_linear, member):
    linear = nn.Linear(*reversed(stacked_linear.weight.shape[1:]), bias=stacked_linear.bias is not None)
    linear.load_state_dict({key: tensor[member] for key, tensor in stacked_linear.state_dict().items()})
    return linear


def extract_block(block, member):
    linear = extract_linear(block.linear, member)
    return nn.Sequential(linear, nn.BatchNorm1d(linear.out_features) if block.norm else nn.Identity(), nn.ReLU())


class ReferenceModel(nn.Module):
    """One member as torch.nn layers, for two table columns and three encoder layers of width 32."""

    def __init__(self, network, member):
        super().__init__()
        self.layer_weights = network.fusion.layer_mixes["1"].compute_weights()[member].clone()
        self.modality_logits = torch.zeros(2, requires_grad=True)
        self.projections = nn.ModuleList(extract_block(block, member) for block in network.fusion.projections)
        hidden_blocks = [extract_block(block, member) for block in network.hidden_blocks]
        self.mlp = nn.Sequential(*hidden_blocks, extract_linear(network.head, member))

    def forward(self, inputs):
        columns = inputs[:, :2]
        words = torch.einsum("bld,l->bd", inputs[:, 2:].view(-1, 3, 32), self.layer_weights)
        if not self.projections:
            return self.mlp(torch.cat([columns, words], 1))
        weights = self.modality_logits.softmax(0)
        return self.mlp(weights[0] * self.projections[0](columns) + weights[1] * self.projections[1](words))


def compute_ccc_loss(outputs, targets):
    covariance = torch.cov(torch.stack([outputs, targets]), correction=0)
    return 1 - 2 * covariance[0, 1] / (covariance.trace() + (outputs.mean() - targets.mean()) ** 2)


@pytest.mark.parametrize(
    ("target", "settings", "accumulated_batches"),
    [
        ("valence", {"fusion": "concatenate"}, 1),
        ("valence", {"loss": "mse", "batch_norm": False}, 1),
        ("emotion", {"class_weights": True}, 1),
        ("valence", {"fusion": "concatenate"}, 3),
        ("emotion", {"class_weights": True, "optimizer": partial(torch.optim.SGD, lr=0.05, momentum=0.9)}, 2),
    ],
)
def test_member_matches_reference_model_on_same_batches(project, tiny, target, settings, accumulated_batches):
    data, model = create_data(project, tiny, target), AffectModel(**REFERENCE_SETTINGS | settings)
    snapshots = {}
    # This callback runs before early stopping replaces the latest weights by the best ones.
    snapshot_callback = LambdaCallback(
        on_train_start=lambda *_: snapshots.update(reference=ReferenceModel(model.networks[0], MEMBER)),
        on_train_end=lambda *_: snapshots.update(network=copy.deepcopy(model.networks[0])),
    )
    options = {"max_epochs": EPOCH_COUNT, "accumulate_grad_batches": accumulated_batches, "num_sanity_val_steps": 0}
    Trainer(accelerator="cpu", callbacks=[snapshot_callback], **options, **QUIET_TRAINER_OPTIONS).fit(model, data)
    reference, store = snapshots["reference"], data.feature_store

    features = store.source.read_rows(np.arange(121))
    train_rows, val_rows = (store.get_row_indices(target, split)[MEMBER] for split in ("train", "val"))
    scaler = make_pipeline(StandardScaler(), SimpleImputer()).fit(features[train_rows].numpy())
    inputs = torch.tensor(scaler.transform(features.numpy()))
    targets = torch.tensor(data.validated_corpus.corpus.values[target]).float()
    mean, std = (0, 1) if target == "emotion" else (targets[train_rows].mean(), targets[train_rows].std(correction=0))
    targets = (targets - mean) / std
    untrained_outputs = reference.eval()(inputs).detach()

    def compute_loss(rows):
        outputs = reference(inputs[rows]).squeeze(1)
        if target == "emotion":
            return F.cross_entropy(outputs, targets[rows].long(), 1 / targets[train_rows].long().bincount())
        return (F.mse_loss if "loss" in settings else compute_ccc_loss)(outputs, targets[rows])

    optimizer = settings.get("optimizer", torch.optim.Adam)(reference.parameters())
    dataset = store.get_split_dataset(store.spec.model_groups[0], "train")
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, DECAY_EPOCHS * dataset.step_count)
    squared_gradient_sum = 0
    for epoch in range(EPOCH_COUNT):
        reference.train()
        batches = [rows[MEMBER] for rows in sample_training_indices(dataset, store.spec.fold_seeds, epoch)]
        for start in range(0, len(batches), accumulated_batches):
            window = batches[start : start + accumulated_batches]
            optimizer.zero_grad()
            for rows in window:
                assert set(rows.tolist()) <= set(train_rows)
                (compute_loss(rows) / accumulated_batches).backward()
            optimizer.step()
            for _ in window:
                scheduler.step()
        if reference.projections:  # One AdaGrad-Norm step of the modality weights on the validation loss.
            reference.eval()
            (gradients,) = torch.autograd.grad(compute_loss(val_rows), reference.modality_logits)
            squared_gradient_sum += gradients.square().sum()
            reference.modality_logits.data -= gradients / squared_gradient_sum.sqrt()

    outputs = (snapshots["network"].eval()(features.expand(5, -1, -1))[MEMBER] - mean) / std
    tolerance = 5e-3 if reference.projections else 2e-4
    torch.testing.assert_close(outputs, reference.eval()(inputs), atol=tolerance, rtol=0)
    assert (outputs - untrained_outputs).abs().max() > 0.02


def test_member_is_independent_of_other_members(project, tiny):
    all_folds, single_fold = (create_data(project, tiny, "valence") for _ in range(2))
    spec = single_fold.extract_features().spec
    single_fold = single_fold.select_model_group(spec.model_groups[0], spec.fold_seeds[2:3])
    states = []
    for data, member in [(all_folds, 2), (single_fold, 0)]:
        model = AffectModel(projection_width=16, hidden=[8], learning_rate=0.01, patience=2)
        fit_with_trainer(model, data, 12)
        state = {key: tensor[member] for key, tensor in model.state_dict().items()}
        states.append(state | {"epoch": model.early_stopping.best_epochs[0][member]})
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)


def test_state_dict_uses_stored_keys():
    data = AffectData(make_rows(), ["valence", "emotion"], {"a": Columns(["a"]), "b": Columns(["b"])}, seeds=1)
    model = AffectModel(hidden=[4], head=nn.Linear)
    fit_with_trainer(model, data, 1)
    assert model.state_dict().keys() >= {
        "stacks.0.scaler.limit",
        "stacks.0.fusion.modality_mix.squared_slopes",
        "stacks.0.blocks.0.norm.running_var",
        "stacks.0.head.member_copies.4.weight",
        "stacks.0.output.deviation",
        "stacks.0.output.range",
        "stacks.1.output.counts",
    }


def test_state_dict_rejects_attribute_without_stored_key():
    model = AffectModel()
    model.build(AffectData(make_rows(), ["valence"], {"a": Columns(["a"])}).extract_features().spec)
    model.networks[0].scaler.register_buffer("median", torch.zeros(5))
    with pytest.raises(KeyError, match="median"):
        model.state_dict()


def test_dropout_mask_depends_only_on_fold_seed_and_step():
    def compute_masks(fold_seeds, batch_index):
        dropout = SeededDropout([0.3], [0], fold_seeds, 0, batch_index, BatchShard(0, 50, 50))
        return dropout.drop_units(torch.ones(len(fold_seeds), 50, 201))

    fold_seeds = [FoldSeed(0, 1, 0), FoldSeed(0, 2, 0)]
    masks = compute_masks(fold_seeds, 0)
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert masks.mean().item() == pytest.approx(1, abs=0.02)
    assert masks[1].equal(compute_masks(fold_seeds[1:], 0)[0])
    assert not masks[0].equal(masks[1])
    assert not masks.equal(compute_masks(fold_seeds, 1))


def test_single_input_weight_before_batch_norm_has_zero_gradient():
    block = StackedBlock([1, 2], 8, [torch.Generator().manual_seed(0)] * 2, batch_norm=True)
    padding_mask = torch.tensor([[[1, 0]], [[1, 1]]])
    inputs = torch.randn(2, 16, 2, generator=torch.Generator().manual_seed(1)) * padding_mask
    block(inputs, BatchShard(0, 16, 16), None).square().sum().backward()
    assert block.linear.weight.grad.flatten(1).any(1).tolist() == [False, True]
    assert block.norm.weight.grad.all()
