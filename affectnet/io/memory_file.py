"""Files whose content is in memory, such as uploads."""

from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path, PurePath
from typing import Literal


@dataclass(frozen=True, eq=False)
class InMemoryFile:
    """The content of a file, with the part of the ``Path`` interface that readers use.

    Attributes:
        name: The name of the file in messages. It is never opened.
        content: The bytes of the file.
    """

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix

    def open(self, mode: Literal["rb"]) -> BytesIO:
        """Return a new reader of the content, which is not copied."""
        return BytesIO(self.content)


ReadableFile = Path | InMemoryFile
