"""MemberWeightAveraging, against NumPy's and pandas' moving averages."""

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.callbacks import LambdaCallback
from python_api import create_data, fit_with_trainer

from affectnet import AffectModel


def test_validation_uses_moving_average_without_affecting_training(project, tiny):
    def record_validated_weights(span):
        weights = []
        model = AffectModel(projection_width=8, modality_weights=False, weight_averaging=span)
        recorder = LambdaCallback(
            on_validation_epoch_end=lambda *_: weights.append(model.networks[0].head.weight.detach().clone())
        )
        fit_with_trainer(model, create_data(project, tiny, "valence"), 8, recorder)
        return torch.stack(weights).flatten(1).numpy()

    unaveraged, averaged = record_validated_weights(1), record_validated_weights(3)
    np.testing.assert_allclose(averaged[2], np.average(unaveraged[:3], 0, [1, 2, 3]), atol=1e-6)
    expected = pd.DataFrame([averaged[4], *unaveraged[5:]]).ewm(alpha=1 / 3, adjust=False).mean()
    np.testing.assert_allclose(averaged[4:], expected, atol=1e-6)
