"""The function ``explain``, which fits interpretable models to the features that have named columns."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from affectnet.data.datamodule import AffectData
from affectnet.data.feature_store import FeatureStore
from affectnet.errors import InputError
from affectnet.io.tables.table import write_table
from affectnet.models.custom_components import create_scorer, validate_target_kinds
from affectnet.models.module import AffectModule
from affectnet.runs.directory import EXPLAIN_METHODS, RunDirectory
from affectnet.runs.run import Run
from affectnet.runtime.distributed import run_on_rank_zero
from affectnet.runtime.progress import create_progress_bar
from affectnet.studies.designs import list_subset_and_full_specs
from affectnet.training.experiment import Experiment, RunOptions
from affectnet.training.run_writer import RunWriter, get_output_directory
from affectnet.training.trainer import command_context, create_trainer, run_on_devices


@command_context()
def explain(
    data: AffectData, model: AffectModule | None = None, *, ridge: float = 0.0, **options: Unpack[RunOptions]
) -> Run:
    """Fit interpretable models to the named feature columns: linear coefficients and decision rules.

    The linear models and the decision trees each get a complete run directory, ``linear/`` and ``tree/``, so that every
    statistic applies to them.

    Args:
        data: The corpus. Only features with named columns are used, such as ``OpenSmile`` and ``Lexicon``.
        model: A model whose metric settings are used. It is not trained.
        ridge: The L2 penalty on the coefficients. At 0, ratings get least squares, and classes a penalty of 1.
        **options: The options of ``fit``.

    Returns:
        The finished run. Its tables have the additional column ``method``, which is ``linear`` or ``tree``.
    """
    if ridge < 0:
        raise InputError(f"ridge (--ridge) must not be negative, got {ridge}.")
    experiment = Experiment.from_options(data, model, options, "explain")
    # Groups are dropped: a group's name would label only those of its features that have named columns.
    experiment = replace(experiment, study=replace(experiment.study.default_to_singles(), groups={}))
    if experiment.data.settings.seeds == "auto":
        experiment = replace(experiment, data=experiment.data.copy(seeds=1))
    feature_names = [name for name, feature in experiment.data.settings.features.items() if feature.has_named_columns]
    if not feature_names:
        raise InputError(
            "data.features has no feature with named columns. Add OpenSmile, Lexicon, Morphosyntax or a FeatureTable."
        )

    default_name = "-".join(filter(None, (options.get("name"), "explain")))
    root = get_output_directory(options) or RunDirectory.with_unique_name(Path("runs"), default_name)
    if root.results_path.exists() or root.checkpoint_path.exists():
        raise InputError(f"{root.path} contains a run of another command. Choose another --out.")
    writers = {
        method: RunWriter("explain", experiment, RunDirectory(root.path / method), options)
        for method in EXPLAIN_METHODS
    }
    launcher = create_trainer(experiment.trainer | {"logger": False})
    if launcher.is_global_zero:
        for writer in writers.values():
            writer.check_directory()
    named_data = experiment.data.select_features(feature_names)
    named_data.trainer = launcher
    validate_target_kinds(experiment.model.hparams, named_data.validate_corpus().corpus.targets)
    named_data.validated_corpus.require_test_rows("explain")

    def run_on_rank() -> Path:
        feature_store = named_data.extract_features()
        feature_store.compute_statistics()
        run_on_rank_zero(lambda: _fit_and_write_runs(writers, feature_store, float(ridge)))
        return root.path

    return Run(run_on_devices(launcher, run_on_rank), trust=True)


def _fit_and_write_runs(writers: dict[str, RunWriter], feature_store: FeatureStore, ridge: float) -> None:
    """Fit the models of each method in ``writers``, and write its run directory."""
    from affectnet.studies.interpretable import fit_model_spec  # scikit-learn takes a second to import.

    corpus = feature_store.validated_corpus
    feature_matrix = feature_store.source.read_rows(np.arange(len(corpus.manifest.ids))).numpy()
    for method, writer in writers.items():
        specs = list_subset_and_full_specs(writer.experiment.study, feature_store.spec)
        spec_tables, parameter_rows = [], []
        with create_progress_bar(f"Fitting {method} models", len(specs), "subset") as progress_bar:
            for spec in specs:
                scorer = create_scorer(writer.config["model"], feature_store.spec.get_target(spec.target))
                tables, parameters = fit_model_spec(method, feature_store, feature_matrix, spec, scorer, ridge)
                spec_tables.append(tables)
                parameter_rows += parameters
                progress_bar.update()

        directory = writer.run_directory
        results = pd.DataFrame([row for tables in spec_tables for row in tables.results])
        writer.start_run(feature_store, family=method, ridge=ridge)
        directory.write_predictions(tables.predictions for tables in spec_tables)
        writer.write_statistics(corpus, results)
        parameters_path = directory.coefficients_path if method == "linear" else directory.rules_path
        write_table(parameters_path, pd.DataFrame(parameter_rows))
        write_table(directory.results_path, results)
        writer.finish_run()
