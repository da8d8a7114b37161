"""Export of a trained model as a self-contained directory, with a model card and an optional ONNX graph."""
