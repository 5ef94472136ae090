"""Reads plain prose as a list of paragraphs."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from truthshift.data.builtin import find_file
from truthshift.data.records import normalize_name
from truthshift.data.structured import is_list
from truthshift.data.tables import TABLE_SUFFIXES, read_table
from truthshift.data.text_files import read_text
from truthshift.errors import InputError, Option, OptionError
from truthshift.options import AnyPath

#: Model-written paragraphs that ship with the package.
PROSE_PATH = Path(__file__).with_name("prose.txt")
_WIKITEXT = "Salesforce/wikitext:wikitext-2-raw-v1:test"
_TEXT_COLUMNS = ("text", "context", "paragraph")
# Text with blank lines, and no line longer than this, is hard-wrapped: its paragraphs end at the blank lines.
_MAX_WRAPPED_LINE_LENGTH = 130
_HEADING = re.compile(r"=.*=")
# WikiText puts spaces around punctuation, which would count as words.
_WIKITEXT_SPACING = re.compile(r" @(.)@ | (?=[,.;:!?%)\]]|'s\b)|(?<=[(\[$]) ")


def read_corpus(source: AnyPath | None, data_directory: AnyPath | None = None) -> list[str]:
    """Read a text file with one paragraph per line, or a table with a `text` column. The default is WikiText-2."""
    if source is None:
        source = (data_directory and find_file(Path(data_directory), "wiki.test.raw")) or _WIKITEXT
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() not in set(TABLE_SUFFIXES) - {".txt"}:
        lines = read_text(path).split("\n")
        text = "\n".join(map(str.strip, lines)).strip()
        if max(map(len, lines)) <= _MAX_WRAPPED_LINE_LENGTH and "\n\n" in text:
            text = re.sub(r"(?<!\n)\n(?!\n)", " ", text)
    else:
        try:
            records = read_table(source, _TEXT_COLUMNS).records
            if invalid_record := next((record for record in records if record.error and not record.values), None):
                raise InputError(
                    f"Can't read {invalid_record.location or 'a row'} of {source}: {invalid_record.error}."
                )
        except InputError as error:
            raise InputError(f"{error} Set {Option('corpus')} to a text file with one paragraph per line.") from error
        text = "\n".join(_iterate_texts([record.values for record in records]))
    if " @-@ " in text:
        text = _WIKITEXT_SPACING.sub(r"\1", text)
    paragraphs = [line for line in map(str.strip, text.split("\n")) if line and not _HEADING.fullmatch(line)]
    if not paragraphs:
        raise OptionError("corpus", source, "has no prose. A table needs a column named text.")
    return paragraphs


def _iterate_texts(root: Any) -> Iterator[str]:
    """Yield the text columns at any depth, which covers SQuAD's layout."""
    stack = [root]
    while stack:
        value = stack.pop()
        if isinstance(value, Mapping):
            texts = [t for name, t in value.items() if normalize_name(name) in _TEXT_COLUMNS and isinstance(t, str)]
            yield from texts
            value = [] if texts else list(value.values())
        if is_list(value):
            stack += list(value)[::-1]
