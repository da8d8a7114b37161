"""AffectData as a stand-alone LightningDataModule, and the stacked batches that the built-in models request."""

import re
import runpy
import textwrap
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_components import Loudness, pop_extracted_lengths
from helpers import RAW_AUDIO, ROOT, assign_split, make_rows, run_train_script
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from affectnet import AffectData, AffectModel
from affectnet.data.datasets import MISSING_CLASS_INDEX, Batch
from affectnet.data.stacked_batches import StackedBatch
from affectnet.errors import DataError, InputError
from affectnet.features import Columns

EXAMPLE_PATH = ROOT / "examples/custom_module.py"
QUIET_TRAINER = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def make_data(rows, targets=("valence", "emotion"), **settings):
    features = {"ab": Columns(["a", "b"]), "c": Columns(["c"])}
    return AffectData(rows, list(targets), features, **{"batch_size": 16} | settings)


def make_audio_data(project, **settings):
    project.add_audio()
    return AffectData(project.rows, ["emotion"], {"loud": Loudness()}, batch_size=16, **RAW_AUDIO, **settings)


def collect_rows(loader):
    return torch.cat([batch.row_indices for batch in loader]).tolist()


def test_properties_neither_validate_nor_extract(project):
    data = make_audio_data(project)
    for name in ("validated_corpus", "feature_store", "feature_widths", "classes", "fold_numbers", "row_ids"):
        with pytest.raises(RuntimeError, match="setup"):
            getattr(data, name)
    data.prepare_data()
    assert data.fold_numbers == [1, 2, 3, 4, 5]
    assert not pop_extracted_lengths()
    data.setup("fit")
    assert len(pop_extracted_lengths()) == 121
    assert data.feature_widths == {"loud": 3}


def test_prepare_data_reports_invalid_rows():
    rows = make_rows()
    rows.loc[3, "speaker"] = ""
    with pytest.raises(DataError) as error:
        make_data(rows).prepare_data()
    assert [issue.row for issue in error.value.problems] == [3]


def test_batches_hold_the_features_and_targets_of_their_rows():
    rows = make_rows()
    data = make_data(rows)
    data.setup("fit")
    assert data.feature_widths == {"ab": 2, "c": 1}
    assert data.classes == {"valence": (), "emotion": ("anger", "joy", "sadness")}
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        assert type(loader) is DataLoader
        for batch in loader:
            assert isinstance(batch, Batch)
            expected = rows.iloc[batch.row_indices]
            assert data.row_ids[batch.row_indices.numpy()].tolist() == expected["id"].tolist()
            np.testing.assert_allclose(batch.features["ab"], expected[["a", "b"]], rtol=1e-6)
            np.testing.assert_allclose(batch.targets["valence"], expected["valence"], rtol=1e-6)
            assert [data.classes["emotion"][index] for index in batch.targets["emotion"]] == list(expected["emotion"])
            assert (batch.targets["valence"].dtype, batch.targets["emotion"].dtype) == (torch.float32, torch.int64)


def test_folds_are_speaker_disjoint_and_test_each_row_once():
    rows = make_rows()
    data = make_data(rows)
    data.setup("fit")
    test_rows = []
    for fold_number in data.fold_numbers:
        fold_data = data.select_fold(fold_number)
        loaders = (fold_data.train_dataloader(), fold_data.val_dataloader(), fold_data.test_dataloader())
        speaker_sets = [set(rows["speaker"][collect_rows(loader)]) for loader in loaders]
        assert sum(map(len, speaker_sets)) == len(set().union(*speaker_sets)) == 11
        assert fold_data.feature_store is data.feature_store
        test_rows += collect_rows(loaders[2])
    assert sorted(test_rows) == list(range(121))
    assert collect_rows(data.test_dataloader()) == collect_rows(data.select_fold(1).test_dataloader())
    assert collect_rows(data.predict_dataloader()) == list(range(121))


def test_missing_targets_are_marked_and_unlabeled_rows_are_omitted():
    rows = assign_split(make_rows())  # Rows 0 to 2 are test rows.
    rows.loc[[0, 2], "valence"], rows.loc[[1, 2], "emotion"] = np.nan, None
    batch = next(iter(make_data(rows).test_dataloader()))
    assert batch.row_indices[:3].tolist() == [0, 1, 11]
    assert batch.targets["valence"][:3].isnan().tolist() == [True, False, False]
    assert (batch.targets["emotion"][:3] == MISSING_CLASS_INDEX).tolist() == [False, True, False]


def test_only_training_batches_have_soft_labels():
    rows = make_rows().assign(first=lambda rows: rows["emotion"], second=lambda rows: rows["emotion"], third="joy")
    data = make_data(rows, ["emotion"], raters={"emotion": ["first", "second", "third"]}, soft_labels=True)
    batch = next(iter(data.train_dataloader()))
    expected = np.where(rows["emotion"][batch.row_indices.numpy()] == "joy", 1, 1 / 3)
    np.testing.assert_allclose(batch.targets["emotion"][:, 1], expected, rtol=1e-6)
    assert next(iter(data.val_dataloader())).targets["emotion"].dtype == torch.int64


@pytest.mark.parametrize(
    "settings",
    [{"augment": {"copies": 1}}, {"augment": {"noise": [0, 10]}, "on_the_fly": True}],
    ids=["offline", "online"],
)
def test_augmentation_varies_only_training_batches(project, settings):
    project.rows = project.rows[:44].copy()
    data = make_audio_data(project, **settings)

    def count_versions(loader):
        return len({tuple(vector) for _ in range(3) for batch in loader for vector in batch.features["loud"].tolist()})

    assert count_versions(data.train_dataloader()) > len(data.train_dataloader().dataset)
    assert count_versions(data.val_dataloader()) == len(data.val_dataloader().dataset)


def test_loaders_honor_inputs():
    data = make_data(make_rows(), inputs=["c"])
    assert list(next(iter(data.train_dataloader())).features) == list(data.feature_widths) == ["c"]


def test_unsupported_settings_are_rejected_by_name():
    with pytest.raises(InputError, match=r"data\.within_speakers"):
        make_data(make_rows(), within_speakers=True).train_dataloader()
    with pytest.raises(InputError, match=r"'all'.*'valence'"):
        AffectData(make_rows(), ["valence"], {"all": Columns(["a", "valence"])}).train_dataloader()
    with pytest.raises(InputError, match=r"select_fold.*\b6\b"):
        make_data(make_rows()).select_fold(6).train_dataloader()


def test_custom_module_example_learns():
    seed_everything(0)
    data = make_data(make_rows(), ["emotion"], folds=2)
    accuracies = runpy.run_path(str(EXAMPLE_PATH))["cross_validate"](data, "emotion", max_epochs=25, **QUIET_TRAINER)
    assert len(accuracies) == 2
    assert min(accuracies) > 0.75  # The majority class has about half of the rows.


@pytest.mark.slow
def test_custom_module_example_runs_as_a_script(project):
    project.add_audio()
    project.rows.assign(pitch=np.where(project.rows["b"] > 0, "high", "low")).to_csv("manifest.csv", index=False)
    output = run_train_script("manifest.csv", "pitch", script=EXAMPLE_PATH, CUDA_VISIBLE_DEVICES="").stdout
    accuracies = [float(value) for value in re.findall(r"\d\.\d+", output.splitlines()[-1])]
    assert len(accuracies) == 5
    assert np.mean(accuracies) > 0.7


@pytest.mark.slow
def test_ddp_shards_extraction_and_batches_for_a_custom_module(project):
    project.add_audio()
    assign_split(project.rows).to_csv("manifest.csv", index=False)
    script = f"""
        import runpy

        import torch
        from custom_components import Loudness
        from lightning.pytorch import Trainer
        from lightning.pytorch.callbacks import LambdaCallback

        from affectnet import AffectData
        from affectnet.runtime.distributed import destroy_process_groups

        data = AffectData("manifest.csv", ["emotion"], dict(loud=Loudness()), batch_size=16, **{RAW_AUDIO})
        module = runpy.run_path({str(EXAMPLE_PATH)!r})["EmotionClassifier"](dict(loud=3), "emotion", 3)
        row_batches = []
        recorder = LambdaCallback(on_train_batch_start=lambda *args: row_batches.append(args[2].row_indices))
        trainer = Trainer(devices=2, max_epochs=1, callbacks=[recorder], logger=False, **{QUIET_TRAINER})
        trainer.fit(module, datamodule=data)
        torch.save(torch.stack(row_batches), f"rows{{trainer.global_rank}}.pt")
        trainer.strategy.barrier()
        del trainer, module, data
        destroy_process_groups()
    """
    Path("train_custom.py").write_text(textwrap.dedent(script))
    run_train_script(script="train_custom.py")
    extracted_counts = [len(pop_extracted_lengths(rank)) for rank in (0, 1)]
    assert sum(extracted_counts) == 121 and min(extracted_counts) > 0
    rows = torch.stack([torch.load(f"rows{rank}.pt") for rank in (0, 1)])
    assert rows.shape == (2, 3, 8)  # 55 training rows give 3 steps of 16 rows over both ranks.
    assert len(rows.unique()) == rows.numel()


def test_stacked_batches_hold_only_tensors_and_default_loaders_return_after_the_fit():
    data, batches = make_data(make_rows(), ["valence"], seeds=1, within_speakers=True), []
    recorder = LambdaCallback(on_train_batch_start=lambda *args: batches.extend(args[2]))
    trainer = Trainer(max_epochs=1, callbacks=[recorder], logger=False, enable_checkpointing=False, **QUIET_TRAINER)
    trainer.fit(AffectModel(robust_scaling=False), data)
    assert batches
    for batch in batches:
        assert all(isinstance(getattr(batch, field.name), torch.Tensor) for field in fields(StackedBatch))
        assert batch.features.shape == (5, 16, 3)
    assert type(data.predict_dataloader()) is DataLoader
