"""The ``cache`` command."""

from argparse import ArgumentParser
from pathlib import Path

from affectnet.errors import InputError, suggest_choice
from affectnet.io.cache import Cache


def run_command(command: str, summary: str, arguments: list[str]) -> None:
    parser = ArgumentParser(prog=f"affectnet {command}", description=summary)
    parser.add_argument("--cache_dir", type=Path, help="the cache directory, as in data.cache_dir")
    deletion = parser.add_mutually_exclusive_group()
    deletion.add_argument(
        "--prune", nargs="+", default=[], metavar="NAME", help="delete the entries of these classes or models"
    )
    deletion.add_argument("--clear", action="store_true", help="delete every entry")
    options = parser.parse_args(arguments)
    cache = Cache(options.cache_dir)

    # A producer is listed as "CLASS MODEL". --prune accepts that label or either of its parts.
    names_by_producer = {producer: {producer, *producer.split(" ", 1)} for producer, _, _ in cache.summarize_steps()}
    valid_names = sorted(set[str]().union(*names_by_producer.values()))
    for name in options.prune:
        if name not in valid_names:
            raise InputError(f"--prune: {cache.path} has no entries of {name!r} ({suggest_choice(name, valid_names)}).")
    selected_producers = [
        producer for producer, names in names_by_producer.items() if options.clear or names.intersection(options.prune)
    ]
    if selected_producers:
        print(f"Deleted {cache.delete_steps(selected_producers):,} entries.")

    print(f"{cache.path} takes {cache.path.stat().st_size / 1e6:,.1f} MB.\n")
    print(f"{'MB':>10} {'Entries':>10}  Producer")
    for producer, entry_count, byte_count in cache.summarize_steps():
        print(f"{byte_count / 1e6:>10,.1f} {entry_count:>10,}  {producer}")
