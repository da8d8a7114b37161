"""Feature extractors. Importing them here lets a config name them without their module."""

from affectnet.features.base import AudioExtractor, Extractor, Feature, Lookup, Tally, TextExtractor
from affectnet.features.columns import Columns
from affectnet.features.context import Context
from affectnet.features.feature_table import FeatureTable
from affectnet.features.frame_table import FrameTable
from affectnet.features.lexicon import Lexicon
from affectnet.features.morphosyntax import Morphosyntax
from affectnet.features.open_smile import OpenSmile
from affectnet.features.speech_encoder import SpeechEncoder
from affectnet.features.text_classifier import TextClassifier
from affectnet.features.text_encoder import TextEncoder

BUILT_IN_FEATURES: tuple[type[Feature], ...] = (
    SpeechEncoder,
    TextEncoder,
    TextClassifier,
    OpenSmile,
    Lexicon,
    Morphosyntax,
    FeatureTable,
    FrameTable,
    Columns,
    Context,
)

__all__ = [
    "AudioExtractor",
    "Columns",
    "Context",
    "Extractor",
    "Feature",
    "FeatureTable",
    "FrameTable",
    "Lexicon",
    "Lookup",
    "Morphosyntax",
    "OpenSmile",
    "SpeechEncoder",
    "Tally",
    "TextClassifier",
    "TextEncoder",
    "TextExtractor",
]
