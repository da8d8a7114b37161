"""Tests of targets in structured cells, such as the JSON in Label Studio's CSV export."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_rows

from affectnet import AffectData
from affectnet.cli import main
from affectnet.errors import DataError
from affectnet.features import Columns

RATINGS = np.arange(121) % 5 + 1


def load_corpus(rows, targets, **options):
    rows.to_csv("export.csv", index=False)
    return AffectData("export.csv", targets, {"a": Columns(["a"])}, **options).load_corpus()


@pytest.mark.parametrize(
    ("template", "kind"),
    [
        ('[{"rating": %d}]', "auto"),
        ('[{"number": %d.0}]', "auto"),
        ("[{'rating': %d}]", "auto"),
        ('{"rating": "%d"}', "auto"),
        ('{"choices": ["%d"]}', "regression"),
        ("[%d]", "regression"),
    ],
)
def test_structured_numbers_are_ratings(template, kind):
    cells = ["[]", "", '[{"rating": null}]', *(template % rating for rating in RATINGS[3:])]
    corpus = load_corpus(make_rows().assign(valence=cells), {"valence": kind})
    assert not corpus.targets[0].classes
    np.testing.assert_array_equal(corpus.values["valence"], np.r_[[np.nan] * 3, RATINGS[3:]])


@pytest.mark.parametrize("template", ['{"choices": ["%s"]}', '[{"taxonomy": [["emotion", "%s"]]}]', "['%s']"])
def test_structured_labels_support_relabel_and_where(template):
    rows = make_rows()
    rows["label"] = [template % label for label in rows["emotion"]]
    corpus = load_corpus(rows, ["label"], relabel={"label": {"joy": "happiness"}}, where={"label": {"not": "anger"}})
    assert corpus.targets[0].classes == ("happiness", "sadness")
    np.testing.assert_array_equal(corpus.values["label"], rows.query("emotion != 'anger'")["emotion"] == "sadness")


def test_equal_taxonomy_leaves_and_bracketed_words_stay_distinct():
    cells = [json.dumps([{"taxonomy": [[root, "other"]]}]) for root in ("bad", "good")] + ["[laughter]"]
    corpus = load_corpus(make_rows(3).assign(label=cells), ["label"])
    assert corpus.targets[0].classes == ("[laughter]", "bad/other", "good/other")


@pytest.mark.parametrize("kind", ["auto", "regression", "classification"])
@pytest.mark.parametrize(
    "cell",
    [
        pytest.param('[{"start": 0.5, "end": 1.5, "rating": 3}]', id="region"),
        pytest.param('[{"rating": 3}, {"rating": 4}]', id="two_ratings"),
        pytest.param('{"choices": ["anger", "joy"]}', id="two_choices"),
        pytest.param("['anger' 'joy']", id="numpy_repr"),
        pytest.param('{"text": "3"}', id="unknown_key"),
        pytest.param('[{"rating": 3', id="truncated"),
        pytest.param("[" * 5000, id="deeply_nested"),
    ],
)
def test_unsupported_structure_is_reported_with_row(cell, kind):
    cells = [cell, *(f'[{{"rating": {rating}}}]' for rating in RATINGS[1:])]
    with pytest.raises(DataError) as error:
        load_corpus(make_rows().assign(valence=cells), {"valence": kind})
    assert [issue.row for issue in error.value.problems] == [2]


def test_repeated_task_annotations_are_read_as_raters(project):
    rows = project.rows
    first = rows.assign(annotator="ann@example.org", valence=[f'[{{"rating": {rating}}}]' for rating in RATINGS])
    second = rows.assign(annotator="bo@example.org", valence='[{"rating": 3}]')
    second["emotion"] = [json.dumps({"choices": [label, "calm"]}) for label in rows["emotion"]]
    project.rows = pd.concat([first, second]).assign(annotation_id=range(242))
    corpus = load_corpus(project.rows, ["valence", "emotion"])
    np.testing.assert_array_equal(corpus.values["valence"], (RATINGS + 3) / 2)
    assert list(corpus.raters["valence"]) == ["ann@example.org", "bo@example.org"]
    assert [corpus.targets[1].classes[int(index)] for index in corpus.values["emotion"]] == list(rows["emotion"])
    main(project.write_arguments("check"))
