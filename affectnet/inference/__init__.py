"""Inference with a trained model on new recordings and texts. Start at :mod:`affectnet.inference.predictor`."""
