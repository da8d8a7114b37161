"""The ``report`` command."""

from argparse import ArgumentParser
from pathlib import Path

from affectnet.errors import InputError
from affectnet.runtime.process import import_without_gc

# The end of every report's title. Only a file that contains it may be overwritten.
REPORT_SIGNATURE = "· affectnet</title>".encode()


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="the directories of finished runs")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report.html"),
        help="the page to write, as NAME.html; its tables and figures are also written to NAME_files/",
    )
    parser.add_argument("--by", nargs="+", default=[], metavar="COLUMN", help="manifest columns to group results by")
    parser.add_argument("--transcripts", action="store_true", help="quote the transcripts of the largest errors")
    options = parser.parse_args(arguments)
    output_path = options.out
    if output_path.suffix.lower() not in {".html", ".htm"}:
        raise InputError(f"--out must end in .html, got {output_path}.")
    if output_path.is_file() and REPORT_SIGNATURE not in output_path.read_bytes():
        raise InputError(f"--out {output_path} exists and is not an affectnet report. Choose another --out.")

    page = import_without_gc("affectnet.report.page")
    from affectnet.runs.directory import RunDirectory

    run_paths = [directory.path for run in options.runs for directory in RunDirectory(run).list_result_directories()]
    asset_directory = output_path.with_name(f"{output_path.stem}_files")
    page.write_report(list(dict.fromkeys(run_paths)), output_path, options.by, asset_directory, options.transcripts)
    print(f"Wrote {output_path}. {asset_directory} has its tables as CSV and LaTeX, and its figures as SVG and PDF.")
