"""Read access to the files of a finished run, filtered by target."""

from pathlib import Path

import pandas as pd

from affectnet.errors import InputError
from affectnet.evaluation.statistics import read_statistics
from affectnet.evaluation.target_results import MODEL_COLUMNS, ModelKey, TargetResults
from affectnet.runs.directory import RunDirectory
from affectnet.runs.notes import NoteCode
from affectnet.runs.scopes import select_rows

# Notes with these codes qualify the scores, so the report repeats them in its summary.
WARNING_CODES = (
    NoteCode.SHARED_AUDIO,
    NoteCode.REPEATED_IDS,
    NoteCode.SOURCE_TRAINING_CORPUS,
    NoteCode.CENTERING_REMOVES_TARGET,
    NoteCode.CENTERING_READS_TEST_INPUTS,
    NoteCode.UNFINISHED_CHECKPOINT,
)


class FinishedRun:
    """The config, provenance and tables of a run that has test scores.

    Attributes:
        targets: The results of each target over all its test rows. For ``transfer``, there is one entry for each
            target and held-out corpus.
    """

    def __init__(self, path: Path) -> None:
        self.directory = RunDirectory(path)
        if not (self.directory.results_path.exists() and (self.directory.statistics_directory / "result.csv").exists()):
            raise InputError(f"{path} is not a finished run with test scores. Pass the --out directory of such a run.")
        self.provenance = self.directory.read_provenance()
        self.config = self.directory.read_config()
        self.command: str = self.provenance["command"]
        self._statistics = read_statistics(self.directory)
        self._tables: dict[Path, pd.DataFrame] = {}

        results = self._read_table(self.directory.results_path)
        self.targets: list[TargetResults] = []
        for name in results["target"].unique():
            target = TargetResults(self.directory, results, name)
            scoped_targets = map(target.select_scope, target.scopes)
            self.targets += [scoped for scoped in scoped_targets if scoped.is_headline]

    @property
    def warnings(self) -> list[str]:
        """The messages of the notes that have one of ``WARNING_CODES``."""
        return [self.provenance["notes"][index] for index in self.find_notes(*WARNING_CODES)]

    def find_notes(self, *codes: NoteCode) -> list[int]:
        """Return the sorted indices of the notes that have one of ``codes``."""
        return sorted({index for code in codes for index in self.provenance["note_codes"].get(code.value, [])})

    def get_statistics(
        self, name: str, target: TargetResults, *, all_metrics: bool = False, all_scopes: bool = False
    ) -> pd.DataFrame:
        """Return a target's rows of a statistics table, or an empty table if the run lacks it.

        Args:
            name: The name of a file in statistics/, without its extension.
            target: The target, which also determines the scope and the metric.
            all_metrics: Include the metrics other than the one that ranks the models.
            all_scopes: Include the corpora and test sets outside the target's scope.
        """
        return _select_target_rows(self._statistics.get(name, pd.DataFrame()), target, all_metrics, all_scopes)

    def get_table(self, path: Path, target: TargetResults) -> pd.DataFrame:
        """Return a target's rows of a CSV file of the run, or an empty table if the file does not exist."""
        return _select_target_rows(self._read_table(path), target)

    def get_main_result(self, target: TargetResults) -> pd.Series:
        """Return the row of statistics/result.csv for the model that was selected among all models."""
        return self.get_statistics("result", target).iloc[0]

    def get_validation_curves(self, target: TargetResults, models: pd.DataFrame) -> dict[str, pd.Series]:
        """Return validation scores indexed by epoch, by legend label.

        A study has a curve for each of ``models``, which are rows of statistics/summary.csv. A fit has one curve, from
        its CSV logs.
        """
        curves = self.get_table(self.directory.curves_path, target)
        if curves.empty:
            return self._read_logged_curve(target)
        key_columns = list(curves.filter(MODEL_COLUMNS))
        curves_by_label = {}
        for key, points in models.filter(MODEL_COLUMNS).merge(curves).groupby(key_columns, sort=False):
            model = ModelKey(*key)
            label = f"{model.features}, layer {model.layer}" if self.command == "layers" else model.features
            curves_by_label[model.setting or label] = points.set_index("epoch")["value"]
        return curves_by_label

    def _read_logged_curve(self, target: TargetResults) -> dict[str, pd.Series]:
        paths = [self.directory.logs_directory / version / "metrics.csv" for version in self.provenance["logs"]]
        logs = pd.concat([pd.DataFrame(), *map(self._read_table, paths)])
        column = f"val/{target.name}/{target.metric}"
        if column not in logs:
            return {}
        # An end-to-end fit logs each member separately. A resumed fit may log an epoch twice.
        scores = logs.dropna(subset=column).drop_duplicates(list(logs.filter(["fold", "repeat", "epoch"])), keep="last")
        return {"Mean over the models": scores.groupby(scores["epoch"] + 1)[column].mean()}

    def _read_table(self, path: Path) -> pd.DataFrame:
        if path not in self._tables:
            self._tables[path] = self.directory.read_table(path)
        return self._tables[path]


def _select_target_rows(
    table: pd.DataFrame, target: TargetResults, all_metrics: bool = False, all_scopes: bool = False
) -> pd.DataFrame:
    filters = {"target": target.name}
    if not all_metrics:
        filters["metric"] = target.metric
    if not all_scopes:
        filters |= target.scope | target.training_set
    return select_rows(table, filters)
