"""Cached vectors of custom extractors are never stale, and are reused wherever their source can be hashed."""

import collections
import dataclasses
import functools
import importlib
import inspect
import runpy
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from custom_components import Loudness
from helpers import make_rows

import affectnet
from affectnet.data.datamodule import AffectData
from affectnet.errors import InputError
from affectnet.features import TextEncoder, TextExtractor
from affectnet.features.pipeline.config import build_pipeline_config, deserialize_components, serialize_components
from affectnet.features.vad.detection import NO_PREPROCESSING
from affectnet.io.cache import Cache
from affectnet.io.config import hashing

ROWS = make_rows(22)
LENGTHS = ROWS["text"].str.len().to_numpy()
SOURCE = """
import functools
import numpy as np
import torch
from affectnet.features import TextExtractor

FACTOR, calls = 1, []

@functools.cache
def measure(text):
    return len(text)

class Base(TextExtractor):
    shift = 0

    def load(self, device):
        self.network = torch.nn.Identity()

    @staticmethod
    def transform(value, power=1):
        return value ** power

class Length(Base):
    @torch.no_grad()
    def extract(self, inputs):
        calls.append(inputs)
        return [np.array([self.transform(FACTOR * measure(text)) + self.shift + 0]) for text in inputs]
"""
SOURCE_EDITS = [
    ("shift + 0", "shift + 1", LENGTHS + 1),
    ("shift = 0", "shift = 2", LENGTHS + 2),
    ("len(text)", "-len(text)", -LENGTHS),
    ("calls = 1", "calls = 3", 3 * LENGTHS),
    ("power=1", "power=2", LENGTHS**2),
]


class WeightedLength(TextExtractor):
    def __init__(self, weights=(1,), scale=1):
        self.weights = weights
        self.scale = scale
        self.offset = 0
        self.row_count = 0

    def extract(self, inputs):
        self.row_count += len(inputs)
        return [np.array([self.scale * float(sum(self.weights)) * len(text) + self.offset]) for text in inputs]


class SummedWeights(WeightedLength):
    def __init__(self, weights):
        super().__init__([float(weights.sum())])


class LockingLength(WeightedLength):
    def __init__(self, is_created_in_load):
        super().__init__()
        self.lock = None if is_created_in_load else threading.Lock()

    def load(self, device):
        self.lock = threading.Lock()


class ShortTextEncoder(TextEncoder):
    def __init__(self, model: str, layer: int = 1, max_tokens: int = 3):
        super().__init__(model, layer, max_tokens=max_tokens)


def create_data(extractor):
    ROWS.to_csv("manifest.csv", index=False)
    return AffectData("manifest.csv", ["valence"], {"length": extractor})


def extract_values(extractor):
    return create_data(extractor).extract_features().source.read_rows(np.arange(len(ROWS))).numpy().ravel()


@pytest.fixture
def run_cell(monkeypatch):
    """Return a function that runs code as a notebook does, in a ``__main__`` module without a file."""

    def run_code(code):
        notebook = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", notebook)
        exec(compile(code, f"<cell {id(notebook)}>", "exec"), vars(notebook))
        return notebook

    return run_code


@pytest.fixture
def import_module(monkeypatch, tmp_path):
    """Return a function that imports a module of the working directory afresh, by default as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for path in tmp_path.glob("*.py"):
            sys.modules.pop(path.stem, None)

    def reimport_module(name, is_new_process=True):
        unload_modules()
        importlib.invalidate_caches()
        if is_new_process:
            monkeypatch.setattr(hashing, "IMPORT_TIME", time.time())
            time.sleep(0.02)  # File timestamps are coarser than the clock.
        return importlib.import_module(name)

    yield reimport_module
    unload_modules()


@pytest.mark.parametrize(("old", "new", "expected"), SOURCE_EDITS)
def test_redefined_notebook_class_is_recomputed(run_cell, old, new, expected):
    np.testing.assert_array_equal(extract_values(run_cell(SOURCE).Length()), LENGTHS)
    np.testing.assert_array_equal(extract_values(run_cell(SOURCE.replace(old, new)).Length()), expected)


def test_notebook_class_is_recomputed_in_every_run(run_cell):
    notebook = run_cell(SOURCE)
    extractor = notebook.Length()
    np.testing.assert_array_equal(extract_values(extractor), LENGTHS)
    notebook.FACTOR = 2
    np.testing.assert_array_equal(extract_values(extractor), 2 * LENGTHS)
    assert len(notebook.calls) == 2


@pytest.mark.slow
def test_run_predictor_keeps_notebook_class_after_redefinition(run_cell):
    data = AffectData(ROWS.assign(valence=LENGTHS + 0.5), ["valence"], {"length": run_cell(SOURCE).Length()}, seeds=1)
    run = affectnet.fit(data, affectnet.LinearProbe(), report=False)
    run_cell(SOURCE.replace("len(text)", "-len(text)"))
    assert np.corrcoef(run.predictor.predict(ROWS)["valence"], LENGTHS)[0, 1] > 0.9


@pytest.mark.parametrize(("old", "new", "expected"), SOURCE_EDITS)
def test_edited_module_is_recomputed(import_module, old, new, expected):
    Path("my_length.py").write_text(SOURCE)
    np.testing.assert_array_equal(extract_values(import_module("my_length").Length()), LENGTHS)
    Path("my_length.py").write_text(SOURCE.replace(old, new))
    np.testing.assert_array_equal(extract_values(import_module("my_length").Length()), expected)


def test_unchanged_module_is_served_from_cache(import_module):
    Path("my_length.py").write_text(SOURCE)
    extract_values(import_module("my_length").Length())
    module = import_module("my_length")
    np.testing.assert_array_equal(extract_values(module.Length()), LENGTHS)
    assert module.calls == []


def test_edited_base_class_is_recomputed(import_module):
    Path("my_subclass.py").write_text("from my_base import Length\nclass Subclass(Length): pass")
    for shift in (0, 2):
        Path("my_base.py").write_text(SOURCE.replace("shift = 0", f"shift = {shift}"))
        np.testing.assert_array_equal(extract_values(import_module("my_subclass").Subclass()), LENGTHS + shift)


@pytest.mark.parametrize("is_new_process", [True, False])
def test_code_that_was_not_reloaded_does_not_poison_cache(import_module, is_new_process):
    source = "import my_helper\n" + SOURCE.replace("len(text)", "my_helper.measure(text)")
    Path("my_helper.py").write_text("def measure(text): return len(text)")
    Path("my_length.py").write_text(source)
    edits = [
        ("my_helper.py", "def measure(text): return 2 * len(text)", 2 * LENGTHS),
        ("my_length.py", source.replace("calls = 1", "calls = 5"), 10 * LENGTHS),
    ]
    for file_name, edited_source, expected in edits:
        outdated_class = import_module("my_length").Length
        original_values = extract_values(outdated_class())
        Path(file_name).write_text(edited_source)
        np.testing.assert_array_equal(extract_values(outdated_class()), original_values)
        np.testing.assert_array_equal(extract_values(import_module("my_length", is_new_process).Length()), expected)


def test_imported_constant_and_class_attribute_change_key(import_module):
    Path("my_length.py").write_text(SOURCE.replace("FACTOR, calls = 1, []", "from my_config import FACTOR\ncalls = []"))
    Path("my_config.py").write_text("from my_factor import FACTOR")
    for factor in (2, 3):
        Path("my_factor.py").write_text(f"FACTOR = {factor}")
        module = import_module("my_length")
        np.testing.assert_array_equal(extract_values(module.Length()), factor * LENGTHS)
    module.Base.shift = 1
    np.testing.assert_array_equal(extract_values(module.Length()), 3 * LENGTHS + 1)


def test_import_inside_function_changes_key(import_module):
    lazy_import = "from my_factor import FACTOR; return FACTOR * len(text)"
    Path("my_length.py").write_text(SOURCE.replace("return len(text)", lazy_import))
    for factor in (2, 3):
        Path("my_factor.py").write_text(f"FACTOR = {factor}")
        np.testing.assert_array_equal(extract_values(import_module("my_length").Length()), factor * LENGTHS)


def test_script_class_is_keyed_by_source_and_script_variables(monkeypatch):
    Path("script.py").write_text(SOURCE.replace("calls = 1", "calls = factor") + "values = extract_values(Length())")
    monkeypatch.setattr(hashing, "IMPORT_TIME", time.time())
    for factor, call_count in [(1, 1), (2, 1), (1, 0)]:
        variables = {"factor": factor, "extract_values": extract_values}
        namespace = runpy.run_path(str(Path("script.py").absolute()), variables, "__main__")
        np.testing.assert_array_equal(namespace["values"], factor * LENGTHS)
        assert len(namespace["calls"]) == call_count


def test_unhashable_objects_equal_only_themselves():
    nested = functools.reduce(lambda inner, _: [inner], range(100_000), torch.eye(2))
    for create in (threading.Lock, lambda: torch.eye(2).to_sparse(), lambda: functools.partial(print, nested)):
        instance = create()
        assert hashing.hash_object(instance) == hashing.hash_object(instance) != hashing.hash_object(create())


def test_unhashable_argument_is_recomputed_in_every_run():
    weights = collections.UserList([1])
    vars(weights)["lock"] = threading.Lock()
    extractor = WeightedLength(weights)
    np.testing.assert_array_equal(extract_values(extractor), LENGTHS)
    weights[0] = 2
    np.testing.assert_array_equal(extract_values(extractor), 2 * LENGTHS)


def test_attribute_changed_after_construction_changes_key():
    weights = [1]
    reassigned, mutated = WeightedLength(), WeightedLength(weights)
    reassigned.scale, weights[0] = 2, 3
    cases = [(reassigned, 2), (mutated, 3), (WeightedLength(), 1), (WeightedLength([1]), 1), (reassigned, 2)]
    for extractor, factor in cases:
        np.testing.assert_array_equal(extract_values(extractor), factor * LENGTHS)
    assert reassigned.row_count == ROWS["text"].nunique()


def test_checkpoint_restores_changed_attributes():
    extractor = WeightedLength()
    extractor.scale, extractor.offset = 2, 5
    np.testing.assert_array_equal(extract_values(extractor), 2 * LENGTHS + 5)
    serialized = serialize_components(build_pipeline_config({"length": extractor}, {}, NO_PREPROCESSING))
    restored = deserialize_components(serialized, trust=True)[0]["length"]
    assert (restored.scale, restored.offset, restored.row_count) == (2, 5, 0)


def test_argument_mutated_after_construction_does_not_poison_cache():
    weights = np.ones(1)
    extractor = SummedWeights(weights)
    extract_values(extractor)
    weights[0] = 2
    np.testing.assert_array_equal(extract_values(extractor), LENGTHS)
    np.testing.assert_array_equal(extract_values(SummedWeights(weights)), 2 * LENGTHS)


def test_changed_attribute_of_built_in_class_changes_key(tiny):
    changed = TextEncoder(tiny("bert"), layer=1)
    changed.max_tokens = 3
    truncated, complete = extract_values(changed), extract_values(TextEncoder(tiny("bert"), layer=1))
    np.testing.assert_array_equal(truncated, extract_values(TextEncoder(tiny("bert"), layer=1, max_tokens=3)))
    assert not np.allclose(truncated, complete)


def test_subclass_omits_arguments_that_built_in_class_omits(tiny):
    fields = ShortTextEncoder(tiny("bert")).get_cache_key_fields(Cache())
    assert (fields["class"], fields["settings"]) == ("ShortTextEncoder", {"max_tokens": 3})


def test_attribute_changed_during_run_raises():
    extractor = WeightedLength()
    data = create_data(extractor)
    data.validate_corpus()
    extractor.scale = 2
    with pytest.raises(InputError, match="'length'"):
        data.extract_features()


@pytest.mark.parametrize("create_zeros", [np.zeros, torch.zeros])
def test_array_argument_is_keyed_by_all_values(create_zeros):
    for total in (1, 2):
        weights = create_zeros(2001)
        weights[1000] = total
        np.testing.assert_array_equal(extract_values(WeightedLength(weights)), total * LENGTHS)
    duplicate = WeightedLength(weights * 1)
    extract_values(duplicate)
    assert duplicate.row_count == 0


def test_single_file_class_keeps_key_fields_and_signature():
    assert set(Loudness(2.0).get_cache_key_fields(Cache())) == {"class", "version", "settings", "source"}
    assert list(inspect.signature(Loudness).parameters) == ["scale", "input"]


@pytest.mark.parametrize("is_created_in_load", [True, False])
def test_unhashable_attribute_is_cached_only_if_created_in_load(is_created_in_load):
    extractors = [LockingLength(is_created_in_load) for _ in range(2)]
    for extractor in extractors:
        np.testing.assert_array_equal(extract_values(extractor), LENGTHS)
    assert extractors[1].row_count == (0 if is_created_in_load else ROWS["text"].nunique())


class FileFactor(TextExtractor):
    def __init__(self, path: Path):
        self.factor = float(path.read_text())

    def extract(self, inputs):
        return [np.array([self.factor * len(text)]) for text in inputs]


class OptionalPathFactor(FileFactor):
    def __init__(self, path: str | Path):
        super().__init__(Path(path))


@dataclasses.dataclass
class DataclassFactor(TextExtractor):
    path: Path

    def extract(self, inputs):
        return [np.array([float(self.path.read_text()) * len(text)]) for text in inputs]


@pytest.mark.parametrize("extractor_class", [FileFactor, OptionalPathFactor, DataclassFactor])
def test_path_passed_as_string_is_keyed_by_file_content(extractor_class):
    for factor in (2, 3):
        Path("factor.txt").write_text(str(factor))
        np.testing.assert_array_equal(extract_values(extractor_class("factor.txt")), factor * LENGTHS)


def test_file_edited_after_construction_does_not_poison_cache():
    path = Path("factor.txt")
    path.write_text("2")
    extractor = FileFactor(path)
    extract_values(extractor)
    path.write_text("3")
    np.testing.assert_array_equal(extract_values(extractor), 2 * LENGTHS)
    np.testing.assert_array_equal(extract_values(FileFactor(path)), 3 * LENGTHS)


@pytest.mark.parametrize(
    ("definition", "expression", "edit"),
    [
        ("SCALE = 1", "SCALE", lambda module: setattr(module, "SCALE", 2)),
        ("OPTIONS = {'scale': 1}", "OPTIONS['scale']", lambda module: module.OPTIONS.update(scale=2)),
        ("def get_scale(): return 1", "get_scale()", lambda module: setattr(module, "get_scale", lambda: 2)),
    ],
)
def test_module_variable_changed_by_caller_changes_key(import_module, definition, expression, edit):
    Path("my_length.py").write_text(SOURCE.replace("FACTOR * ", f"{expression} * ") + definition)
    module = import_module("my_length")
    np.testing.assert_array_equal(extract_values(module.Length()), LENGTHS)
    edit(module)
    np.testing.assert_array_equal(extract_values(module.Length()), 2 * LENGTHS)


def test_module_variable_from_environment_changes_key(import_module, monkeypatch):
    Path("my_length.py").write_text(SOURCE + "import os\nFACTOR = int(os.environ['FACTOR'])")
    for factor, call_count in [(2, 1), (3, 1), (2, 0)]:
        monkeypatch.setenv("FACTOR", str(factor))
        module = import_module("my_length")
        np.testing.assert_array_equal(extract_values(module.Length()), factor * LENGTHS)
        assert len(module.calls) == call_count


def test_mutated_class_attribute_is_recomputed(import_module):
    Path("my_length.py").write_text(SOURCE.replace("shift = 0", "shifts = [0]").replace("self.shift", "self.shifts[0]"))
    module = import_module("my_length")
    for shift in (0, 2):
        module.Base.shifts[0] = shift
        np.testing.assert_array_equal(extract_values(module.Length()), LENGTHS + shift)
    assert "nonce" not in import_module("my_length").Length().get_cache_key_fields(Cache())
