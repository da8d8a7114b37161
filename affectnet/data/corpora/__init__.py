"""Recipes that build manifests for public corpora and corpus formats from their distributed files.

Each recipe takes the corpus's root directory. The column ``audio`` holds paths. A row that cannot be used has the split
``unused``, and the reason in the column ``note``.
"""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from affectnet.data.corpora.audformat import prepare_audformat
from affectnet.data.corpora.audiofolder import prepare_audiofolder
from affectnet.data.corpora.common import RatedCorpus
from affectnet.data.corpora.emobox import prepare_emobox
from affectnet.data.corpora.file_names import prepare_class_directories, prepare_cremad, prepare_emodb, prepare_ravdess
from affectnet.data.corpora.finnaffect import prepare_finnaffect
from affectnet.data.corpora.iemocap import prepare_iemocap
from affectnet.data.corpora.meld import prepare_meld
from affectnet.data.corpora.msp_podcast import prepare_msp_podcast

RECIPES: dict[str, Callable[[Path], pd.DataFrame | RatedCorpus]] = {
    "finnaffect": prepare_finnaffect,
    "meld": prepare_meld,
    "emodb": prepare_emodb,
    "ravdess": prepare_ravdess,
    "cremad": prepare_cremad,
    "iemocap": prepare_iemocap,
    "msp-podcast": prepare_msp_podcast,
    "audformat": prepare_audformat,
    "emobox": prepare_emobox,
    "audiofolder": prepare_audiofolder,
    "folder": prepare_class_directories,
}
