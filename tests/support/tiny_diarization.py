"""A pyannote pipeline with random weights, in the directory layout of pyannote/speaker-diarization-community-1."""

import lightning
import numpy as np
import torch
import yaml

EMBEDDING_WIDTH = 16
CONFIG = {
    "pipeline": {
        "name": "pyannote.audio.pipelines.SpeakerDiarization",
        "params": {
            "clustering": "VBxClustering",
            "segmentation": "$model/segmentation",
            "segmentation_step": 0.5,
            "embedding": "$model/embedding",
            "plda": "$model/plda",
        },
    },
    "params": {"clustering": {"threshold": 0.01, "Fa": 0.07, "Fb": 0.8}, "segmentation": {"min_duration_off": 0.3}},
}


def save_pipeline(directory):
    """Write the pipeline, and return ``directory``."""
    from pyannote.audio.core.task import Problem, Resolution, Specifications
    from pyannote.audio.models.embedding import XVectorSincNet
    from pyannote.audio.models.segmentation import PyanNet

    torch.manual_seed(0)
    segmentation = PyanNet(lstm={"hidden_size": 8, "num_layers": 1}, linear={"num_layers": 0})
    segmentation.specifications = Specifications(
        Problem.MONO_LABEL_CLASSIFICATION,
        Resolution.FRAME,
        duration=4.0,
        classes=["a", "b", "c"],
        powerset_max_classes=2,
        permutation_invariant=True,
    )
    segmentation.setup()
    torch.nn.init.zeros_(segmentation.classifier.bias)  # The predicted speakers then depend on the audio.
    embedding = XVectorSincNet(dimension=EMBEDDING_WIDTH)
    embedding.specifications = Specifications(Problem.REPRESENTATION, Resolution.CHUNK, duration=4.0)
    for name, model in {"segmentation": segmentation, "embedding": embedding}.items():
        checkpoint = {
            "state_dict": model.state_dict(),
            "hyper_parameters": dict(model.hparams),
            "pytorch-lightning_version": lightning.__version__,
        }
        model.on_save_checkpoint(checkpoint)
        (directory / name).mkdir(parents=True)
        torch.save(checkpoint, directory / name / "pytorch_model.bin")

    (directory / "plda").mkdir()
    zeros, identity = np.zeros(EMBEDDING_WIDTH), np.eye(EMBEDDING_WIDTH)
    np.savez(directory / "plda/xvec_transform.npz", mean1=zeros, mean2=zeros, lda=identity)
    np.savez(directory / "plda/plda.npz", mu=zeros, tr=identity, psi=np.linspace(9, 1, EMBEDDING_WIDTH))
    (directory / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    return directory
