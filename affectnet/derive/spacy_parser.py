"""Dependency parsing with spaCy."""

import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, override

import torch

from affectnet.derive.base import Parser
from affectnet.errors import InputError
from affectnet.io.cache import Cache, digest_file
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.parses import serialize_conllu
from affectnet.io.pretrained import Pretrained
from affectnet.runtime.extras import require_extra

_OFFICIAL_PIPELINE = re.compile(r"[a-z]{2,3}_(core|dep)_[a-z]+_(sm|md|lg|trf)")


class Spacy(Pretrained, Parser, stored_name="Spacy"):
    """Lemmatization, morphological tagging and dependency parsing with a spaCy pipeline.

    Requires: pip install 'affectnet[spacy]'.

    Args:
        model: The name of an installed pipeline, such as fi_core_news_md, or a pipeline directory.
        input: The text column.
    """

    @coerce_arguments
    def __init__(self, model: str, input: str = "text") -> None:
        require_extra("spacy", required_by="Spacy")
        self.model = model
        self.input = input

    @override
    def get_security_risk(self) -> str | None:
        return None if _OFFICIAL_PIPELINE.fullmatch(self.model) else f"imports {self.model} as a spaCy pipeline"

    @override
    def resolve_revision(self, cache: Cache) -> str:
        """Return the spaCy version, with the package version of the pipeline or the digest of its directory."""
        try:
            if Path(self.model).is_dir():
                package_name, model_version = "", digest_file(Path(self.model))
            else:
                package_name, model_version = self.model, version(self.model)
        except PackageNotFoundError as error:
            raise self._create_load_error(error) from error
        return f"spacy {version('spacy')}, {package_name} {model_version}"

    @override
    def load(self, device: torch.device) -> None:
        import spacy

        try:
            self._pipeline = spacy.load(self.model, exclude=["ner"])
        except (OSError, ValueError) as error:
            raise self._create_load_error(error) from error
        if not self._pipeline.pipe_names:
            raise InputError(f"Spacy's model must be a trained pipeline, got {self.model!r}, which only tokenizes.")

    @override
    def unload(self) -> None:
        del self._pipeline

    @override
    def parse(self, sentences: list[str]) -> list[str]:
        documents = [self._pipeline.make_doc(sentence) for sentence in sentences]
        for document in documents:
            for token in document:  # Preset sentence boundaries make the parser build a single tree.
                token.is_sent_start = token.i == 0
        return [serialize_conllu([map(_to_conllu_fields, document)]) for document in self._pipeline.pipe(documents)]

    def _create_load_error(self, error: Exception) -> InputError:
        return InputError(
            f"The spaCy pipeline {self.model!r} cannot be loaded ({error}). Run: python -m spacy download {self.model}"
        )


def _to_conllu_fields(token: Any) -> dict[str, Any]:
    is_root = token.head.i == token.i
    return {
        "id": token.i + 1,
        "form": token.text,
        "lemma": token.lemma_ or None,
        "upos": token.pos_ or None,
        "xpos": token.tag_ or None,
        "feats": token.morph.to_dict() or None,
        "head": 0 if is_root else token.head.i + 1,
        "deprel": "root" if is_root else token.dep_,
    }
