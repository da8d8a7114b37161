"""Three synthetic corpora with the same task, but different label spellings, column names and feature offsets."""

import pandas as pd
from helpers import make_component, make_rows

CLASSES = ["anger", "joy", "sadness"]


def make_corpora(offset=0.0):
    """Return the corpora by name. They reuse ids and speaker labels, and ``offset`` shifts the features of east."""
    north, south, east = (
        make_rows(row_count, 6, seed).drop(columns="text") for seed, row_count in enumerate((90, 72, 60))
    )
    south["emotion"] = south["emotion"].replace({"anger": "Angry", "joy": "JOY"})
    south.loc[::9, "emotion"] = "boredom"
    east[["a", "b"]] += offset
    return {"north": north, "south": south, "east": east.rename(columns={"speaker": "actor", "emotion": "label"})}


def use_corpora(project, corpora=None, **east_keys):
    """Write each corpus in a different table format, configure ``project`` to read them, and return them."""
    corpora = corpora or make_corpora()
    corpora["north"].to_csv("north.csv", index=False)
    corpora["south"].to_csv("south.csv", index=False, sep=";", decimal=",")
    corpora["east"].to_parquet("east.parquet")
    east = {"manifest": "east.parquet", "columns": {"speaker": "actor", "emotion": "label"}} | east_keys
    project.data |= {
        "manifest": {"north": "north.csv", "south": "south.csv", "east": east},
        "targets": {"emotion": CLASSES},
        "relabel": {"emotion": {"angry": "anger"}},
        "other_labels": "drop",
        "features": {"ab": make_component("Columns", names=["a", "b"])},
    }
    return corpora


def concatenate_corpora(corpora):
    """Return the rows that a run configured by ``use_corpora`` is expected to read."""
    tables = {name: table.rename(columns={"actor": "speaker", "label": "emotion"}) for name, table in corpora.items()}
    rows = pd.concat(tables, names=["corpus"]).reset_index("corpus").reset_index(drop=True)
    rows["emotion"] = rows["emotion"].replace({"Angry": "anger", "JOY": "joy"})
    return rows[rows["emotion"] != "boredom"]
