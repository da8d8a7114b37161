"""What this release writes, and what it migrates earlier formats to, has exactly the keys of the stored schemas."""

import json

import pytest
import torch
from helpers import ROOT

import affectnet
from affectnet.runs import schemas
from affectnet.runs.checkpoints import DATA_KEY, METADATA_KEY, load_checkpoint
from affectnet.runs.directory import RunDirectory

STORED_RUNS = sorted((ROOT / "tests/stored").glob("*/run"))


def assert_has_schema(entry, schema):
    assert schema.__required_keys__ <= entry.keys() <= schema.__annotations__.keys()


def assert_checkpoint_has_schema(checkpoint):
    spec, description = checkpoint[METADATA_KEY]["layout"], checkpoint[DATA_KEY]
    assert_has_schema(checkpoint[METADATA_KEY], schemas.StoredMetadata)
    assert_has_schema(spec, schemas.StoredEnsembleSpec)
    assert_has_schema(spec["features"][0], schemas.StoredFeature)
    assert_has_schema(spec["targets"][0], schemas.StoredTarget)
    assert_has_schema(spec["draws"][0], schemas.StoredFoldSeed)
    assert_has_schema(spec["stacks"][0][0], schemas.StoredModelSpec)
    assert_has_schema(description, schemas.StoredDataDescription)
    assert_has_schema(description["conventions"], schemas.StoredManifestOptions)
    assert_has_schema(description["hearing"], schemas.StoredAudioPreprocessing)


def test_new_run_and_export_have_schema_keys(project):
    project.data["center"] = "speaker"
    run = project.fit()
    checkpoint = torch.load(run.checkpoint)
    checkpoint[DATA_KEY].setdefault("full_precision", False)  # Only the migration of format 1 sets this flag.
    assert_checkpoint_has_schema(checkpoint)
    assert_has_schema(checkpoint[DATA_KEY]["center"], schemas.StoredCentering)
    assert schemas.StoredProvenance.__required_keys__ <= run.provenance.keys()

    export_directory = affectnet.export(run.checkpoint, "export")
    assert_has_schema(json.loads((export_directory / "affectnet.json").read_text()), schemas.StoredExportIndex)
    assert_checkpoint_has_schema(load_checkpoint(export_directory, allow_export=True))


@pytest.mark.parametrize("run_path", STORED_RUNS, ids=lambda path: path.parent.name)
def test_migrated_run_has_schema_keys(run_path):
    directory = RunDirectory(run_path)
    assert_checkpoint_has_schema(load_checkpoint(directory.checkpoint_path))
    assert schemas.StoredProvenance.__required_keys__ <= directory.read_provenance().keys()


@pytest.mark.parametrize("export_format", range(1, schemas.EXPORT_FORMAT + 1))
def test_migrated_export_has_schema_keys(export_format):
    export_directory = ROOT / f"tests/stored_exports/{export_format}/export"
    assert_checkpoint_has_schema(load_checkpoint(export_directory, allow_export=True))
