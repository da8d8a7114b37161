"""The public interface to a finished run.

The methods of :class:`Run` import the higher layers that they need, so that opening a run stays cheap.
"""

import html
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from affectnet.errors import InputError, suggest_choice
from affectnet.io.cache import digest_file, digest_json
from affectnet.io.config.class_paths import LocalPath
from affectnet.runs.directory import RunDirectory

if TYPE_CHECKING:
    from affectnet.inference.predictor import Predictor

_SUMMARY_COLUMNS = (
    *("method", "target", "trained_on", "corpus", "test_set", "features", "setting"),
    *("metric", "value", "low", "high", "baseline", "mean_of"),
)


class Run:
    """A finished run, as ``fit``, ``ablate`` and the other functions return it. A notebook displays its report.

    Tables are read from the run directory on first access, and a run of an earlier release is migrated in memory. For
    ``explain``, each table has the additional column ``method``, which is ``linear`` or ``tree``.

    Args:
        folder: The directory of a finished run, which a command or a function wrote.
        trust: Allow the run's checkpoint and config to import classes from outside affectnet, and to send text to the
            endpoint of a ``Rewrite`` step.
        local_paths: The run's lambdas and classes that exist only in this process. ``fit`` and the studies set this.

    Attributes:
        path: The absolute path of the run directory.
        config: The run's resolved config, with the values that ``auto`` resolved to for the seeds and the batch size.
        provenance: The command, the package versions, the revisions of the pretrained models, and the notes on the
            data and the splits.

    Raises:
        InputError: If ``folder`` does not contain a finished run.

    Example:
        ```python
        run = Run("runs/mine")
        run.statistics["result"]
        run.predictor.predict("a.wav")
        ```
    """

    def __init__(
        self, folder: str | Path, trust: bool = False, *, local_paths: Mapping[str, LocalPath] | None = None
    ) -> None:
        self.path = Path(folder).expanduser().absolute()
        self._trust = trust
        self._local_paths = local_paths or {}
        self._directories = RunDirectory(self.path).list_result_directories()
        if not all(directory.results_path.exists() for directory in self._directories):
            raise InputError(
                f"{folder} does not contain a finished run, since it has no results.csv. To resume an interrupted "
                "run, start it again."
            )
        self._main_directory = self._directories[0]
        self._results_mtime_ns = self._main_directory.results_path.stat().st_mtime_ns
        self.provenance: dict[str, Any] = self._main_directory.read_provenance()
        self.config: dict[str, Any] = self._main_directory.read_config()

    @cached_property
    def results(self) -> pd.DataFrame:
        """The value of each metric, for each model, fold and split. The fold ``all`` is the pooled score."""
        return self._read_tables(lambda directory: directory.read_table(directory.results_path))

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """The prediction and the true value of each validation and test row, for each model and fold."""
        return self._read_tables(lambda directory: pd.read_parquet(directory.predictions_path))

    @cached_property
    def statistics(self) -> dict[str, pd.DataFrame]:
        """The tables under ``statistics/`` by name: ``result``, ``summary``, and any others that the run has."""
        from affectnet.evaluation.statistics import read_statistics

        self._require_unchanged()
        statistics = [read_statistics(directory) for directory in self._directories]
        return {name: self._concatenate_tables([tables[name] for tables in statistics]) for name in statistics[0]}

    @cached_property
    def predictor(self) -> "Predictor":
        """The run's model, for predictions on new data.

        A study stores no model, so for ``ablate``, ``layers`` and ``sweep`` the first access calls ``fit_best``.
        ``explain`` and ``transfer`` have no predictor.
        """
        from affectnet.inference.predictor import Predictor

        self._require_unchanged()
        command = self.provenance["command"]
        if command in {"ablate", "layers", "sweep"}:
            return self.fit_best().predictor
        if command in {"explain", "transfer"}:
            raise InputError(f"A run of {command} stores only its tables. For a model that predicts, use fit.")
        checkpoint = self._main_directory.checkpoint_path if command == "fit" else self.provenance["checkpoint"]
        return Predictor._from_run(checkpoint, self._trust, self.path, self.config["data"], self._local_paths)

    def table(self, name: str) -> pd.DataFrame:
        """Read one of the run's other CSV files.

        Args:
            name: The stem of the file name: ``weights``, ``curves``, ``settings``, ``coefficients`` or ``rules``.

        Raises:
            InputError: If the run has no such table.
        """
        names = sorted({path.stem for directory in self._directories for path in directory.path.glob("*.csv")})
        if name not in names:
            raise InputError(f"{self.path} has no table {name!r} ({suggest_choice(name, names)}).")
        return self._read_tables(lambda directory: directory.read_table(directory.path / f"{name}.csv"))

    def fit_best(self, target: str | None = None) -> "Run":
        """Fit the best feature combination, layer or setting of an ``ablate``, ``layers`` or ``sweep`` run.

        The new run is stored under ``best/``, beside its config, and later calls reuse it.

        Args:
            target: The target whose best model to fit. It may be omitted if the study has only one.

        Returns:
            The run of that fit.
        """
        from affectnet.training.experiment import Experiment
        from affectnet.training.runner import fit

        self._require_unchanged()
        targets = self.results["target"].unique().tolist()
        if target is None and len(targets) == 1:
            target = targets[0]
        if target is None or target not in targets:
            raise InputError(
                f"`target` must be one of {targets}, as in run.fit_best({targets[0]!r}).predictor, got {target!r}."
            )
        config_path = self._main_directory.get_best_config_path(target)
        if not config_path.exists():
            raise InputError(f"{self.path} has no best model to fit, since it is not a run of ablate, layers or sweep.")

        # The digest keeps a later study in this directory from reusing this fit.
        digest = digest_json([digest_file(config_path), digest_file(self._main_directory.results_path)])
        output_directory = config_path.with_name(f"{config_path.stem}-{digest[:8]}")
        if RunDirectory(output_directory).results_path.exists():
            return Run(output_directory, self._trust, local_paths=self._local_paths)
        best = Experiment.from_config_file(config_path, self._trust, self._local_paths)
        return fit(best.data, best.model, out=output_directory, trainer=best.trainer, report=self.provenance["report"])

    def __repr__(self) -> str:
        pooled_results = self.results.query("fold == 'all'")
        summary = self.statistics.get("result", pooled_results).filter(_SUMMARY_COLUMNS)
        return f"Run({str(self.path)!r})\n{summary.to_string(index=False, float_format='{:.3f}'.format)}"

    def _repr_html_(self) -> str | None:
        """Return the report in an iframe, which isolates its style sheet from the notebook's."""
        if not self.statistics:
            return None
        directory = self._main_directory
        if len(self._directories) == 1 and directory.report_path.exists() and not directory.has_outdated_statistics:
            page = directory.report_path.read_text("utf-8")
        else:
            from affectnet.report.page import render_report

            page = render_report([directory.path for directory in self._directories])
        style = "width: 100%; height: 720px; border: 0; background: white"
        return f'<div><iframe sandbox="allow-downloads" style="{style}" srcdoc="{html.escape(page)}"></iframe></div>'

    def _require_unchanged(self) -> None:
        """Raise an ``InputError`` if another run has replaced this one, whose files are read lazily."""
        results_path = self._main_directory.results_path
        if not results_path.exists() or results_path.stat().st_mtime_ns != self._results_mtime_ns:
            raise InputError(f"The run in {self.path} has been replaced or removed. Open it again with affectnet.Run.")

    def _read_tables(self, read_table: Callable[[RunDirectory], pd.DataFrame]) -> pd.DataFrame:
        self._require_unchanged()
        return self._concatenate_tables([read_table(directory) for directory in self._directories])

    def _concatenate_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Join the tables of the result directories, with a ``method`` column if there are several."""
        if len(tables) == 1:
            return tables[0]
        tables_by_method = {
            directory.path.name: table
            for directory, table in zip(self._directories, tables, strict=True)
            if not table.empty
        }
        return pd.concat(tables_by_method, names=["method"]).reset_index("method").reset_index(drop=True)
