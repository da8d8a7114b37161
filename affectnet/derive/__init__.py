"""Preprocessing steps, which derive a column from another. A config can name these classes without a module path."""

from affectnet.derive.base import Step, Transform
from affectnet.derive.conllu_file import Conllu
from affectnet.derive.demucs import Demucs
from affectnet.derive.rewrite import Rewrite
from affectnet.derive.spacy_parser import Spacy
from affectnet.derive.spectral_gate import SpectralGate
from affectnet.derive.trankit_parser import Trankit
from affectnet.derive.whisper.step import Whisper

BUILT_IN_STEPS: tuple[type[Step], ...] = (Whisper, Demucs, SpectralGate, Rewrite, Trankit, Spacy, Conllu)

__all__ = ["Conllu", "Demucs", "Rewrite", "Spacy", "SpectralGate", "Step", "Trankit", "Transform", "Whisper"]
