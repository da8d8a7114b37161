"""Store a tiny export in the current format under tests/stored_exports, for later releases to open."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers as hf
from scipy.io import wavfile

import affectnet
from affectnet.features import Columns, Feature, SpeechEncoder, TextEncoder
from affectnet.inference.export.synthetic_speech import synthesize_speech
from affectnet.runs.schemas import EXPORT_FORMAT

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "day"]
SIZE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
CONVOLUTIONS = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


def save_models(directory: Path) -> None:
    torch.manual_seed(0)
    hf.AutoModel.from_config(hf.Wav2Vec2Config.from_dict(SIZE | CONVOLUTIONS)).save_pretrained(directory / "voice")
    hf.Wav2Vec2FeatureExtractor().save_pretrained(directory / "voice")
    text = hf.BertConfig.from_dict(SIZE | {"vocab_size": len(WORDS), "max_position_embeddings": 16})
    hf.AutoModel.from_config(text).save_pretrained(directory / "words")
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(directory / "words")


def write_manifest(directory: Path, row_count: int) -> Path:
    rows = pd.DataFrame({"audio": [f"{index}.wav" for index in range(row_count)], "speaker": np.arange(row_count) // 2})
    for index, name in enumerate(rows["audio"]):
        wavfile.write(directory / name, 16_000, (synthesize_speech(0.6, index + 1) * 32767).astype("int16"))
    rows = rows.assign(text=["good day", "bad"] * (row_count // 2), emotion=["joy", "anger"] * (row_count // 2))
    rows.assign(a=rows.index / 10, valence=rows.index % 5 / 4).to_csv(directory / "rows.csv", index=False)
    return directory / "rows.csv"


def main() -> None:
    output_directory = Path(__file__).parents[1] / "tests/stored_exports" / str(EXPORT_FORMAT)
    if output_directory.exists():
        sys.exit(f"{output_directory} exists, and must not change.")
    with tempfile.TemporaryDirectory() as scratch:
        save_models(work_directory := Path(scratch))
        features: dict[str, Feature] = {
            "a": Columns(["a"]),
            "voice": SpeechEncoder(str(work_directory / "voice"), 1),
            "words": TextEncoder(str(work_directory / "words"), trainable_layers=1),
        }
        create_data = partial(
            affectnet.AffectData,
            targets=["valence", "emotion"],
            folds=2,
            seeds=1,
            cache_dir=work_directory,
        )
        rows = pd.read_csv(write_manifest(work_directory, 60))
        rows["audio"] = [str(work_directory / name) for name in rows["audio"]]
        # The source of init_from gives the members a prior, and its encoder gives the export a link.
        source_data = create_data(rows[30:], features={"linked": SpeechEncoder("openai/whisper-tiny", 0)})
        source = affectnet.fit(source_data, affectnet.LinearProbe(), out=work_directory / "source", report=False)
        data = create_data(rows[:30], features=features)
        model = affectnet.EndToEndModel(pooling="mean", projection_width=2, init_from=str(source.path / "model.ckpt"))
        run = affectnet.fit(data, model, out=work_directory / "run", trainer={"max_epochs": 3}, report=False)
        affectnet.export(run.path / "model.ckpt", output_directory / "export", link_models=True)
        run.predictor.predict(write_manifest(output_directory, 2)).to_csv(
            output_directory / "predicted.csv", index=False
        )


if __name__ == "__main__":
    main()
