"""Training backends, which turn data and folds into trained models and predictions."""

from affectnet.models.module import AffectModule
from affectnet.training.backends.base import Backend, GroupContext, GroupPlan, SpecResult, Workload
from affectnet.training.backends.closed_form import ClosedFormBackend
from affectnet.training.backends.end_to_end import EndToEndBackend
from affectnet.training.backends.stacked import StackedBackend

__all__ = ["Backend", "GroupContext", "GroupPlan", "SpecResult", "Workload", "get_backend"]

BACKEND_CLASSES: dict[str, type[Backend]] = {
    "AffectModel": StackedBackend,
    "LinearProbe": ClosedFormBackend,
    "EndToEndModel": EndToEndBackend,
}


def get_backend(model: AffectModule) -> Backend:
    """Return the backend that trains ``model``."""
    return BACKEND_CLASSES[model.NAME](model)
