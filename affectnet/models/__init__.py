"""The LightningModules, with their networks, losses and metrics."""

from typing import TYPE_CHECKING, Any

import affectnet
from affectnet.models.gated_fusion import GatedFusion

if TYPE_CHECKING:
    from affectnet.models.affect_model import AffectModel
    from affectnet.models.end_to_end.model import EndToEndModel
    from affectnet.models.linear_probe import LinearProbe

__all__ = ["AffectModel", "EndToEndModel", "GatedFusion", "LinearProbe"]


def __getattr__(name: str) -> Any:
    """Import a model class on first access, because prediction imports this package and needs no Lightning."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(affectnet, name)
