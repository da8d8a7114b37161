"""Tiny parser models in the formats of spaCy and Trankit."""

import os
import subprocess
from pathlib import Path

from affectnet.runtime.trankit_environment import get_environment_directory, get_interpreter_path

GOLD_ANNOTATIONS = {
    "words": ["good", "days", "end", "."],
    "lemmas": ["good", "day", "end", "."],
    "pos": ["ADJ", "NOUN", "VERB", "PUNCT"],
    "morphs": ["Degree=Pos", "Case=Nom|Number=Plur", "Tense=Pres", ""],
    "heads": [1, 2, 2, 2],
    "deps": ["amod", "nsubj", "ROOT", "punct"],
}


def save_spacy(directory):
    """Save a pipeline that is overfitted to ``GOLD_ANNOTATIONS``, and return ``directory``."""
    import spacy
    from spacy.training import Example

    spacy.util.fix_random_seed(0)
    pipeline = spacy.blank("xx")
    pipeline.add_pipe("morphologizer")
    pipeline.add_pipe("trainable_lemmatizer", config={"min_tree_freq": 1})
    pipeline.add_pipe("parser", config={"min_action_freq": 1})
    examples = [Example.from_dict(pipeline.make_doc("good days end."), GOLD_ANNOTATIONS)]
    optimizer = pipeline.initialize(lambda: examples)
    for _ in range(40):
        pipeline.update(examples, sgd=optimizer)
    pipeline.to_disk(directory)
    return directory


def save_trankit(directory):
    """Save randomly initialized Finnish models, and return the arguments with which ``Trankit`` loads them."""
    command = [get_interpreter_path(get_environment_directory()), "-I", Path(__file__).with_name("random_trankit.py")]
    subprocess.run(command, cwd=directory, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return {"model": str(directory / "model"), "encoder": str(directory / "xlm-roberta-base")}
