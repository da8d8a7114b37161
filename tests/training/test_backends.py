"""The selection of a training backend, and the interface that studies use."""

import pytest

from affectnet import AffectModel, InputError, LinearProbe
from affectnet.training.backends import get_backend


class CustomModel(AffectModel):
    def on_train_epoch_end(self):
        pass


class CustomProbe(LinearProbe):
    def on_train_epoch_end(self):
        pass


@pytest.mark.parametrize(("model_name", "expected"), [("AffectModel", "stacked"), ("LinearProbe", "closed_form")])
def test_provenance_names_backend(project, model_name, expected):
    assert project.fit("run", "--model", model_name).provenance["backend"] == expected


def test_subclass_uses_backend_of_its_base_class():
    assert get_backend(CustomModel()).name == "stacked"
    assert get_backend(CustomProbe()).name == "closed_form"


def test_only_unmodified_network_varies_hyperparameters_within_group():
    assert "dropout" in get_backend(AffectModel()).per_spec_keys
    assert get_backend(CustomModel()).per_spec_keys == ()
    assert get_backend(LinearProbe()).per_spec_keys == ()


def test_study_rejects_probe_subclass_with_custom_methods():
    with pytest.raises(InputError, match="CustomProbe"):
        get_backend(CustomProbe()).check_study_support()
