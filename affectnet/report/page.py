"""The self-contained HTML report of one or more runs."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd

from affectnet.errors import InputError
from affectnet.evaluation.target_results import TargetResults
from affectnet.models.metrics import get_metric_title
from affectnet.report import figures, model_comparison, prose, selected_model
from affectnet.report.blocks import INTERVAL_COLUMNS, Block, Plot, Section, Table, select_columns
from affectnet.report.finished_run import FinishedRun
from affectnet.runs.scopes import SCOPE_COLUMNS, format_scope
from affectnet.runtime.files import atomic_write

MEDIA_TYPES = {"csv": "text/csv", "tex": "text/plain", "svg": "image/svg+xml"}
MAX_FILE_STEM_LENGTH = 100


def write_report(
    run_paths: Sequence[Path],
    output_path: Path,
    subgroup_columns: Sequence[str] = (),
    assets_directory: Path | None = None,
    include_transcripts: bool = False,
) -> None:
    """Write the report of ``run_paths`` to ``output_path``. See ``render_report`` for the other arguments."""
    html = render_report(run_paths, subgroup_columns, assets_directory, include_transcripts)
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")


def render_report(
    run_paths: Sequence[Path],
    subgroup_columns: Sequence[str] = (),
    assets_directory: Path | None = None,
    include_transcripts: bool = False,
) -> str:
    """Return the report of finished runs as an HTML page.

    Args:
        run_paths: The run directories. With several, the page starts with a comparison of them.
        subgroup_columns: The manifest columns to break the scores down by. If empty, suitable ones are selected.
        assets_directory: If set, each table is also written there as CSV and LaTeX, and each plot as SVG and PDF.
        include_transcripts: Whether to quote the transcripts of the rows with the worst errors.
    """
    is_comparison = len(run_paths) > 1
    runs = {str(path) if is_comparison else path.resolve().name: FinishedRun(path) for path in run_paths}
    # Matplotlib reads some parameters when a figure is saved, so rendering stays inside this context.
    with matplotlib.rc_context(figures.RC_PARAMS):
        sections = [_build_comparison_section(runs)] if is_comparison else []
        for name, run in runs.items():
            title_prefix = f"{name}: " if is_comparison else ""
            sections += _build_run_sections(run, title_prefix, subgroup_columns, include_transcripts)
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("affectnet.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        environment.globals |= {"to_data_uri": _to_data_uri, "make_file_stem": _make_file_stem, "zip": zip}
        html = environment.get_template("page.html").render(title=", ".join(runs), sections=sections)
        if assets_directory:
            _write_assets(sections, assets_directory)
    return html


def _get_target_title(target: TargetResults) -> str:
    scope = format_scope(target.scope)
    return f"{target.name} in {scope}" if scope else target.name


def _build_run_sections(
    run: FinishedRun, title_prefix: str, subgroup_columns: Sequence[str], include_transcripts: bool
) -> Iterator[Section]:
    for name, scoped_targets in groupby(run.targets, lambda target: target.name):
        targets = list(scoped_targets)
        if targets[0].is_transfer:
            from affectnet.report.cross_corpus import build_transfer_section

            yield build_transfer_section(run, targets[0], title_prefix + name)
        for target in targets:
            yield _build_target_section(run, target, title_prefix, subgroup_columns, include_transcripts)
    components = Table("Features and preprocessing steps", prose.tabulate_components(run))
    yield Section(f"{title_prefix}Methods", [*prose.render_methods(run), components])


def _build_target_section(
    run: FinishedRun,
    target: TargetResults,
    title_prefix: str,
    subgroup_columns: Sequence[str],
    include_transcripts: bool,
) -> Section:
    blocks: list[Block] = []
    contribution_tables: list[Table] = []
    if not run.get_statistics("contributions", target).empty:
        contribution_tables += model_comparison.tabulate_contributions(run, target)
        blocks += model_comparison.plot_contributions(run, target)
    blocks += selected_model.tabulate_corpus_scores(run, target)
    blocks += selected_model.tabulate_degradation(run, target)
    if run.command in {"layers", "sweep"} or len(run.get_statistics("summary", target)) > 1:
        blocks += model_comparison.build_ranking_blocks(run, target)
    else:
        blocks.append(selected_model.tabulate_all_metrics(run, target))
    blocks += selected_model.tabulate_interpretable_model(run, target)
    blocks += selected_model.plot_learned_weights(run, target)
    blocks += selected_model.build_error_blocks(run, target, subgroup_columns, include_transcripts)

    title = title_prefix + _get_target_title(target)
    if target.is_transfer:  # The summary of the transfer section covers all corpora.
        return Section(title, [*contribution_tables, *blocks])
    return Section(title, blocks, prose.render_summary(run, target), contribution_tables)


def _build_comparison_section(runs: Mapping[str, FinishedRun]) -> Section:
    from affectnet.evaluation.run_comparison import compare_runs

    results = pd.DataFrame(
        run.get_main_result(target).to_dict() | {"run": name, "target": _get_target_title(target)}
        for name, run in runs.items()
        for target in run.targets
    )
    columns = {name: name for name in ("target", "run", "features", "layer", "setting", "metric")}
    columns |= {"value": "test", **INTERVAL_COLUMNS, "baseline": "chance level", "mean_of": "mean of", "note": "note"}
    results = select_columns(results.assign(metric=results["metric"].map(get_metric_title)), columns)
    note = "The model that was selected on validation in each run."
    blocks: list[Block] = [Table("Results", results.sort_values("target", kind="stable"), note)]
    for (target_title, metric_title), rows in results.groupby(["target", "metric"], sort=False):
        figure = figures.plot_bars(list(rows["run"]), rows["test"], rows["low"], rows["high"], f"Test {metric_title}")
        blocks.append(Plot(str(target_title), figure))

    try:
        differences = compare_runs(list(runs))
    except InputError as error:
        blocks.append(f"Paired differences are not available. {error}")
    else:
        columns = {name: name for name in ("target", *SCOPE_COLUMNS, "metric", "this", "minus", "difference")}
        columns |= {**INTERVAL_COLUMNS, "p_holm": "p (Holm)", "note": "note"}
        blocks.append(Table("Paired differences", select_columns(differences, columns)))
    return Section("All runs", blocks)


def _write_assets(sections: Sequence[Section], directory: Path) -> None:
    for section_number, section in enumerate(sections, start=1):
        for block in (*section.summary_tables, *section.blocks):
            if isinstance(block, Plot):
                files = block.export_files() | {"pdf": block.pdf}
            elif isinstance(block, Table) and not block.frame.empty:
                files = block.export_files()
            else:
                continue
            stem = f"{section_number}-{_make_file_stem(section.title, block.title)}"
            for extension, content in files.items():
                with atomic_write(directory / f"{stem}.{extension}") as temporary_path:
                    temporary_path.write_bytes(content)


def _make_file_stem(*titles: str) -> str:
    """Join titles into a file name without an extension.

    >>> _make_file_stem("valence", "By gender")
    'valence-by-gender'
    """
    return re.sub(r"\W+", "-", " ".join(titles).lower()).strip("-")[-MAX_FILE_STEM_LENGTH:]


def _to_data_uri(extension: str, content: bytes) -> str:
    return f"data:{MEDIA_TYPES[extension]};base64,{base64.b64encode(content).decode()}"
