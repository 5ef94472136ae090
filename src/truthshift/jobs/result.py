"""What a job returns, and what a run directory opens as."""

import html
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from truthshift.errors import InputError
from truthshift.formats import REPORT_FILE, SUMMARY_FILE
from truthshift.options import AnyPath
from truthshift.reports.page import ReportPage
from truthshift.runs.directory import format_json, get_table_path, read_stored_table
from truthshift.runs.manifest import Manifest, read_manifest


class Result(ABC):
    """The base class of finished runs. In a notebook, a result displays its HTML report."""

    #: The command that writes it, and the table that a finished run has.
    COMMAND: ClassVar[str]
    MAIN_TABLE: ClassVar[str]

    #: The content of run.json: the run's settings, model and data.
    manifest: Manifest
    #: The run directory, or None if the run had no `out`.
    path: Path | None

    @classmethod
    def open(cls, path: AnyPath) -> Self:
        """Read the run directory `path`. Raises `InputError` if the run is unfinished, or is another command's."""
        directory = Path(path).expanduser()
        manifest = read_manifest(directory)
        if manifest["command"] != cls.COMMAND:
            raise InputError(f"{directory} contains a {manifest['command']} run, not a {cls.COMMAND} run.")
        if not cls._is_complete(directory, manifest):
            raise InputError(f"The run in {directory} is not finished. Repeat its command to resume it.")
        return cls.read_tables(directory, manifest)

    @classmethod
    def _is_complete(cls, directory: Path, manifest: Manifest) -> bool:
        return get_table_path(directory, cls.MAIN_TABLE).exists()

    @classmethod
    def read_tables(cls, directory: Path, manifest: Manifest) -> Self:
        return cls(read_stored_table(directory, cls.MAIN_TABLE), manifest, directory)  # type: ignore[call-arg]

    @property
    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""

    @property
    @abstractmethod
    def page(self) -> ReportPage:
        """The parts of the report."""

    def html(self) -> str:
        """Return the report as one self-contained HTML page."""
        return self.page.render_html()

    def list_files(self) -> dict[str, Callable[[], str]]:
        """Return file name -> a function that gives the content, for the files that are derived from the tables."""
        return {SUMMARY_FILE: lambda: format_json(self.summary), REPORT_FILE: self.html}

    def _repr_html_(self) -> str:
        """A frame isolates the notebook from the page's scripts and styles."""
        page, style = html.escape(self.html()), "width:100%;height:900px;border:0"
        return f'<iframe sandbox="allow-scripts allow-downloads" srcdoc="{page}" style="{style}"></iframe>'

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifest['settings']['model']!r} on {self.manifest['data']!r})"
