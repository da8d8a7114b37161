"""The stored keys of the ensemble spec and of augmented copies."""

from types import SimpleNamespace

from helpers import make_rows

from affectnet import AffectData, Augmentation
from affectnet.data.augmentation import AugmentedClip
from affectnet.data.spec import EnsembleSpec
from affectnet.features import Columns
from affectnet.runs.schemas import StoredEnsembleSpec


def test_spec_round_trips_through_the_stored_schema():
    data = AffectData(make_rows(), ["valence", "emotion"], {"abc": Columns(["a", "b", "c"])})
    spec = data.extract_features().spec
    stored = spec.to_dict()
    assert stored.keys() == StoredEnsembleSpec.__annotations__.keys()
    assert stored["draws"][0] == {"seed": 0, "fold": 1, "repeat": 0}
    assert vars(EnsembleSpec.from_dict(stored)) == vars(spec)
    exported = spec.drop_training_digests().to_dict()
    assert stored["seen_ids"] and not any(value for key, value in exported.items() if key.startswith("seen_"))


def test_augmented_clip_keys_match_release_0_6():
    clip = SimpleNamespace(key="0123abcd")
    augmentations = [Augmentation(copies=2), Augmentation(speed=[0.9, 1.1], gain=[-6, 6], reverb_level=[0, 1])]
    assert [AugmentedClip(clip, augmentation, 1).key[:16] for augmentation in augmentations] == [
        "daea6b95560d9eea",
        "684bdd8b1d6f3107",
    ]
