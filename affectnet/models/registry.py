"""The model classes that a config or a checkpoint can name."""

from affectnet.errors import InputError, suggest_choice
from affectnet.models.affect_model import AffectModel
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.models.linear_probe import LinearProbe
from affectnet.models.module import AffectModule

MODEL_CLASSES: dict[str, type[AffectModule]] = {
    model_class.NAME: model_class for model_class in (AffectModel, LinearProbe, EndToEndModel)
}


def get_model_class(class_path: str) -> type[AffectModule]:
    """Return the model class for a bare name, such as ``LinearProbe``, or an import path under ``affectnet``."""
    name = class_path.rpartition(".")[2] if class_path.startswith("affectnet.") else class_path
    if name not in MODEL_CLASSES:
        raise InputError(f"model.class_path cannot be {class_path!r} ({suggest_choice(name, MODEL_CLASSES)}).")
    return MODEL_CLASSES[name]
