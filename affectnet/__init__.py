"""Speech emotion research on PyTorch Lightning: from recordings and ratings to results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from affectnet.errors import InputError as InputError
from affectnet.version import __version__ as __version__

if TYPE_CHECKING:
    from affectnet.data.augmentation import Augmentation as Augmentation
    from affectnet.data.datamodule import AffectData as AffectData
    from affectnet.inference.export.exporter import export as export
    from affectnet.inference.predictor import Predictor as Predictor
    from affectnet.inference.speakers.summary import summarize_speakers as summarize_speakers
    from affectnet.models.affect_model import AffectModel as AffectModel
    from affectnet.models.end_to_end.model import EndToEndModel as EndToEndModel
    from affectnet.models.linear_probe import LinearProbe as LinearProbe
    from affectnet.runs.run import Run as Run
    from affectnet.runs.study import Study as Study
    from affectnet.studies.commands import ablate as ablate
    from affectnet.studies.commands import layers as layers
    from affectnet.studies.commands import sweep as sweep
    from affectnet.studies.commands import transfer as transfer
    from affectnet.studies.explanation import explain as explain
    from affectnet.training.extraction import extract as extract
    from affectnet.training.runner import fit as fit
    from affectnet.training.runner import test as test
    from affectnet.training.runner import validate as validate

# The module that defines each public name. Imports are lazy, so that light commands do not wait for PyTorch.
_MODULE_BY_NAME = {
    "Augmentation": "data.augmentation",
    "AffectData": "data.datamodule",
    "export": "inference.export.exporter",
    "Predictor": "inference.predictor",
    "summarize_speakers": "inference.speakers.summary",
    "AffectModel": "models.affect_model",
    "LinearProbe": "models.linear_probe",
    "EndToEndModel": "models.end_to_end.model",
    "Run": "runs.run",
    "Study": "runs.study",
    "ablate": "studies.commands",
    "layers": "studies.commands",
    "sweep": "studies.commands",
    "transfer": "studies.commands",
    "explain": "studies.explanation",
    "extract": "training.extraction",
    "fit": "training.runner",
    "test": "training.runner",
    "validate": "training.runner",
}
__all__ = ["InputError", "__version__"]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'affectnet' has no attribute {name!r}")
    return getattr(import_module(f"affectnet.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
