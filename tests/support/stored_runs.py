"""Conversion of a new run directory to format 5, for tests of the migrations."""

import pandas as pd
import yaml
from helpers import compute_reference_metric

KEYS_ADDED_AFTER_FORMAT_5 = {"transcribed", "note_codes", "backend", "method_settings"}


def downgrade_run(run):
    """Rewrite the files of ``run`` in place, as format 5 stored them."""
    provenance = {key: value for key, value in run.provenance.items() if key not in KEYS_ADDED_AFTER_FORMAT_5}
    (run.directory / "provenance.yaml").write_text(yaml.safe_dump(provenance | {"format": 5}))
    (run.directory / "statistics/contributions.csv").unlink(missing_ok=True)
    test_rows_path = run.directory / "test_rows.parquet"
    test_rows = pd.read_parquet(test_rows_path).drop(columns=["dialogue", "duplicate_group"], errors="ignore")
    test_rows.to_parquet(test_rows_path)
    if "corpus" in run.results:
        _pool_corpus_scores(run)


def _pool_corpus_scores(run):
    """Replace each mean over the corpora by the score on their pooled rows."""
    key_columns = ["features", "target", "fold", "split"]
    results = run.results.copy()
    predictions = run.predictions.groupby(key_columns)
    for index, row in results[results["corpus"] == "all"].iterrows():
        pooled = predictions.get_group(tuple(row[key_columns]))
        results.loc[index, "value"] = compute_reference_metric(row["metric"], pooled["truth"], pooled["prediction"])
    results.to_csv(run.directory / "results.csv", index=False)
