"""The ``check`` command."""

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from affectnet.cli.lightning_cli import AffectCLI
from affectnet.data.audit import RATING_RANGE_ROWS, CorpusAudit
from affectnet.errors import MAX_CELL_LENGTH, MAX_LISTED_ITEMS, format_issues, raise_for_issues, sanitize_message
from affectnet.models.end_to_end.model import EndToEndModel
from affectnet.runs.notes import Note, NoteCode, has_code, limit_notes
from affectnet.studies.conditions import suppress_notes
from affectnet.training.end_to_end_conversion import find_end_to_end_keys
from affectnet.training.experiment import Experiment

MAX_TABLE_COLUMNS = 30
# The console width at which a table is measured, so that none of its cells wraps.
UNLIMITED_WIDTH = 10_000


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    cli = AffectCLI(command, summary, arguments)
    settings = cli.datamodule.settings
    if not settings.targets:
        print("data.targets is empty, so labels and splits are not checked, and only extract can run this config.")
    audit = CorpusAudit(settings)
    for title, counts in audit.compute_count_tables().items():
        # A target that has errors and this many classes is probably free text.
        if not audit.errors or len(counts) <= MAX_LISTED_ITEMS:
            _print_counts(title, counts)
    print(*limit_notes(audit.notes), sep="\n")
    if audit.warnings:
        print(f"\nWarnings:\n{format_issues(audit.warnings)}")
    raise_for_issues(audit.errors)
    if not (isinstance(cli.model, EndToEndModel) or find_end_to_end_keys("fit", settings, cli.study)):
        settings.require_feature_augmentation()
    elif settings.targets:
        source_notes = _validate_end_to_end_model(cli)
        for note in source_notes:
            print(note)
        if has_code(source_notes, NoteCode.SOURCE_TRAINING_CORPUS):
            audit.limitations.append("model.init_from was trained on some of the rows")
    print(f"\n{_format_verdict(audit)}")


def _validate_end_to_end_model(cli: AffectCLI) -> list[Note | str]:
    """Return the notes on ``init_from``, and raise ``InputError`` if an end-to-end key does not suit the data."""
    experiment = Experiment.from_options(cli.datamodule, cli.model, {"study": cli.study, "trainer": cli.trainer_config})
    data = experiment.data.select_features(cli.study.select_base_features(cli.datamodule.settings.features))
    with suppress_notes():
        experiment.model.validate_data(data, "fit")
    return [note for note in data.validated_corpus.notes if "model.init_from" in str(note)]


def _format_verdict(audit: CorpusAudit) -> str:
    """Return the last line of the output, for an audit without errors."""
    if audit.limitations:
        return f"No errors were found, but {', and '.join(audit.limitations)}."
    return "No errors were found." if audit.warnings else "No problems were found."


def _print_counts(title: str, counts: pd.DataFrame) -> None:
    """Print ``counts``, which has a column for each partition.

    If that is wider than the console, it is transposed, and split by column into tables that fit.
    """
    console = Console()
    transposed_cells = pd.DataFrame(
        {
            label: [_format_count(value, is_rating=label in RATING_RANGE_ROWS) for value in row]
            for label, row in counts.iterrows()
        },
        index=counts.columns,
    )

    def fits_console(cells: pd.DataFrame) -> bool:
        options = console.options.update_width(UNLIMITED_WIDTH)
        return console.measure(_create_table(title, cells), options=options).maximum <= console.width

    if fits_console(transposed_cells.T):
        console.print(_create_table(title, transposed_cells.T), "")
        return
    remaining_cells = transposed_cells
    while remaining_cells.shape[1]:
        column_count = min(remaining_cells.shape[1], MAX_TABLE_COLUMNS)
        while column_count > 1 and not fits_console(remaining_cells.iloc[:, :column_count]):
            column_count -= 1
        console.print(_create_table(title, remaining_cells.iloc[:, :column_count]), "")
        remaining_cells = remaining_cells.iloc[:, column_count:]


def _create_table(title: str, cells: pd.DataFrame) -> Table:
    table = Table(box=None)
    table.add_column(Text(title), overflow="fold")
    for column in cells:
        table.add_column(Text(sanitize_message(str(column), MAX_CELL_LENGTH)), justify="right", overflow="fold")
    for label, row in cells.iterrows():
        table.add_row(Text(sanitize_message(str(label), MAX_CELL_LENGTH)), *row)
    return table


def _format_count(value: float, is_rating: bool) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.4g}" if is_rating else f"{value:,.1f}".removesuffix(".0")
