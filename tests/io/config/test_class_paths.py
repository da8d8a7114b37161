"""Serialisation of objects to class paths, including objects that exist only in this process."""

import copy
import gc
import inspect
import io
import weakref

import numpy as np
import pytest
import torch
import yaml
from custom_components import Loudness

from affectnet import AffectModel
from affectnet.errors import InputError
from affectnet.features import Feature, Lexicon, Morphosyntax, TextEncoder
from affectnet.io.config.class_paths import (
    bind_local_paths,
    collect_local_paths,
    has_custom_methods,
    instantiate,
    resolve_import_path,
    serialize,
    strip_local_paths,
)
from affectnet.io.config.hashing import hash_object


def create_scaler(factor):
    return lambda value: factor * value


def test_annotations_are_not_custom_methods():
    # From Python 3.14 on, annotations compile to a function in the class body.
    class Annotated(AffectModel):
        size: int

    class WithMethod(Annotated):
        def __len__(self):
            return 1

    assert not has_custom_methods(Annotated(), AffectModel)
    assert has_custom_methods(WithMethod(), AffectModel)


def test_reading_annotations_keeps_class_hash():
    class Annotated:
        size: int = 3

    expected = hash_object(Annotated)
    assert inspect.get_annotations(Annotated) == {"size": int}
    assert hash_object(Annotated) == expected


def test_local_path_depends_on_closure():
    assert serialize(create_scaler(2)) == serialize(create_scaler(2)) != serialize(create_scaler(3))


def test_local_path_resolves_after_deepcopy():
    function = create_scaler(2)
    assert resolve_import_path(copy.deepcopy(serialize(function))["class_path"]) is function


def test_local_path_from_file_requires_binding():
    function = create_scaler(2)
    config = serialize({"loss": function})
    loaded = yaml.safe_load(yaml.safe_dump(config))
    with pytest.raises(InputError, match="<lambda>"):
        resolve_import_path(loaded["loss"]["class_path"])
    bound = bind_local_paths(loaded, collect_local_paths(config))
    assert resolve_import_path(bound["loss"]["class_path"]) is function


def test_stripped_local_path_loads_with_weights_only():
    config, buffer = serialize({"loss": create_scaler(2)}), io.BytesIO()
    torch.save(strip_local_paths(config), buffer)
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=True) == config


def test_serialize_does_not_retain_object():
    function = create_scaler(2)
    reference = weakref.ref(function)
    serialize(function)
    del function
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("feature", "name", "value"),
    [(Loudness(), "scale", 2.0), (TextEncoder("a/b"), "max_tokens", 3), (Morphosyntax(), "keys", ["Case"])],
)
def test_changed_attribute_becomes_init_arg(feature, name, value):
    setattr(feature, name, value)
    serialized = serialize(feature)
    assert serialized["init_args"][name] == value
    assert getattr(instantiate(Feature, serialized), name) == value


def test_instance_with_array_argument_gets_local_path():
    extractor = Loudness(np.ones(3))
    assert instantiate(Feature, serialize(extractor)) is extractor


def test_built_in_constructor_coerces_arguments(tmp_path):
    lexicon = Lexicon(str(tmp_path), columns="valence")
    assert (lexicon.path, lexicon.columns) == (tmp_path, ["valence"])
    with pytest.raises(InputError, match=r"TextEncoder\.max_tokens.*'many'"):
        TextEncoder("a/b", max_tokens="many")
