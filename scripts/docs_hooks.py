"""MkDocs hooks that generate the reference pages from the commands' help and the built-in classes."""

import io
import re
from contextlib import redirect_stdout, suppress
from typing import Any

from affectnet.cli import COMMANDS, main
from affectnet.derive import BUILT_IN_STEPS
from affectnet.features import BUILT_IN_FEATURES

BUILT_IN_CLASSES = {"features": BUILT_IN_FEATURES, "derive": BUILT_IN_STEPS}


def format_command_help(command: str) -> str:
    """Return a section with the output of ``affectnet COMMAND --help``. The config keys have a page of their own."""
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main([command, "--help"])
    return f"## {command}\n\n```text\n{output.getvalue()}```\n"


def format_class_directives(package: str) -> str:
    """Return a mkdocstrings directive for each built-in class of ``affectnet.<package>``."""
    classes = BUILT_IN_CLASSES[package]
    return "\n".join(f"::: affectnet.{package}.{cls.__name__}\n    options: {{heading_level: 2}}\n" for cls in classes)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace the placeholders ``<!-- commands -->`` and ``<!-- classes: PACKAGE -->``."""
    markdown = re.sub("<!-- commands -->", lambda _: "\n".join(map(format_command_help, COMMANDS)), markdown)
    return re.sub(r"<!-- classes: (\w+) -->", lambda match: format_class_directives(match[1]), markdown)
