"""Finds the text of documents and chat messages, as objects, as dicts, and as a spreadsheet cell represents them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from truthshift.data.limits import is_nested_too_deeply

# Where LangChain, LlamaIndex, Haystack and chat messages keep their text, and the object that has it.
_TEXT_FIELDS, _WRAPPER_FIELDS = ("page_content", "text", "content"), ("node", "text_resource", "kwargs", "message")
# JSON text is a document or a message, and not the user's own data, only if it has one of these keys.
_MARKER_FIELDS = {"page_content", "role", "node", "text_resource", "lc", "metadata", "meta"}
_MESSAGE_ROLES = {"question": ("user", "human"), "claim": ("assistant", "ai"), "answer": ("assistant", "ai")}
_MAX_WRAPPER_DEPTH = 8

_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
# A list of strings as JSON, Python or numpy (which has no commas) writes it.
_STRING_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*+)*+\]")
_OBJECT = r"(?:\w*Document|\w*Node\w*|\w*Message)\((?=\w+=)|<[\w.]+ object at 0x"
_STRUCTURE = re.compile(rf"(?:[\[(\s]*+(?:\{{\s*['\"]|{_OBJECT})|[\[(][(\s]*+(?:['\"]|np\.str_)).*[\])}}>]", re.DOTALL)
_PRINTED_OBJECT = re.compile(rf"[\[(\s]*+(?:{_OBJECT}).*[\])>]", re.DOTALL)
_OTHER_LIST_START = re.compile(r"\[\s*(?:[\[(\d-]|(?:None|null|nan|array)\b)")
# Enum members, which Python represents with angle brackets, and the line breaks between the items of a numpy array.
_NON_SYNTAX = re.compile(rf"({_QUOTED})|<[\w.]+: [^<>]*>|(?<=[}})])\n ")


class CellError(Exception):
    """Says why a cell is invalid. The reader adds its location."""


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def find_text(value: Any, role: str, depth: int = 0) -> str | None:
    """Return the text of a document, of a message, or of a conversation's last message by the speaker of `role`."""
    if isinstance(value, str):
        return value
    if value is None or depth > _MAX_WRAPPER_DEPTH:
        return None
    if not is_list(value):
        wrappers = (get_field(value, name) for name in _WRAPPER_FIELDS)
        fields = [*(get_field(value, name) for name in _TEXT_FIELDS), *(w for w in wrappers if not isinstance(w, str))]
        return next((text for field in fields if (text := find_text(field, role, depth + 1)) is not None), None)
    if len(value) == 2 and isinstance(value[1], Real):  # a document with its score
        return find_text(value[0], role, depth + 1)
    speakers = [get_field(item, "role") or get_field(item, "type") for item in value]
    speakers = [getattr(speaker, "value", speaker) for speaker in speakers]
    if speakers and all(speaker in ("text", "input_text", "output_text") for speaker in speakers):
        parts = [find_text(part, role, depth + 1) for part in value]
        return None if None in parts else "".join(filter(None, parts))
    messages = [item for item, speaker in zip(value, speakers, strict=True) if speaker in _MESSAGE_ROLES.get(role, ())]
    return find_text(messages[-1], role, depth + 1) if messages else None


def parse_representation(text: str, role: str) -> Any:
    """Return the strings, documents or messages that `text` represents, or else `text`. Nothing is executed."""
    stripped = text.strip()
    is_langchain_string = stripped.startswith("page_content='") and stripped.endswith(("'", "}"))
    if is_langchain_string and stripped.count("page_content='") == 1:
        body, separator, _ = stripped.removeprefix("page_content='").rpartition("' metadata={")
        return body if separator else stripped.removeprefix("page_content='")[:-1]
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # the parser's nesting limits
        if _STRING_LIST.fullmatch(stripped):
            return list(map(_parse_literal, re.findall(_QUOTED, stripped)))
        if _STRUCTURE.fullmatch(stripped) and _is_saved_structure(value := _parse_literal(stripped), stripped, role):
            return value
    if is_langchain_string or _PRINTED_OBJECT.fullmatch(stripped):
        raise CellError(f"the {role} is a printed object, {stripped[:40]!r}, whose text can't be read. Save the text")
    return text


def parse_structure(value: Any) -> Any:
    """Return the list or dict that a string represents, whatever it contains. Any other value is returned unchanged."""
    if isinstance(value, str) and value.rstrip().endswith(("]", "}", ")")):
        structure = _parse_structure_text(value.strip())
        return structure if isinstance(structure, list | dict) else value
    return value


@lru_cache(maxsize=8)  # several fields of a record are read from the same cell
def _parse_structure_text(text: str) -> Any:
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if _STRING_LIST.fullmatch(text):
            # A cell that was edited in a spreadsheet may have a line break inside a string.
            return [_parse_literal(re.sub(r"\r\n?|\n", r"\\n", item)) for item in re.findall(_QUOTED, text)]
        if _STRUCTURE.fullmatch(text) or _OTHER_LIST_START.match(text):
            return None if is_nested_too_deeply([structure := _parse_literal(text)]) else structure
    return None


def _is_saved_structure(value: Any, text: str, role: str) -> bool:
    """Whether `value`, which was parsed from `text`, is documents or messages, and not data that the user quotes."""
    if isinstance(value, dict):
        is_python = not text.lstrip("{ \n").startswith('"')
        has_text = find_text(value, role) is not None
        return {"role", "content"} <= value.keys() or (has_text and (is_python or bool(_MARKER_FIELDS & value.keys())))
    return isinstance(value, list) and any(find_text(item, role) is not None for item in value)


def get_field(value: Any, name: str) -> Any:
    field = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return None if callable(field) and not isinstance(field, str) else field


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        source = _NON_SYNTAX.sub(lambda match: match[1] or ("None" if match[0][0] == "<" else ","), text)
        return _convert_node(ast.parse(source, mode="eval").body)


def _convert_node(node: ast.expr | None) -> Any:
    """A constructor call becomes a dict of its keywords. Anything else that is not a literal becomes None."""
    if isinstance(node, ast.Call):
        if ast.unparse(node.func) in ("array", "np.str_", "np.float32", "np.float64") and node.args:
            return _convert_node(node.args[0])
        speaker = getattr(node.func, "id", "").removesuffix("Message").lower()
        return {"type": speaker} | {str(keyword.arg): _convert_node(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return dict(zip(map(_convert_node, node.keys), map(_convert_node, node.values), strict=True))
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_convert_node, node.elts))
    return ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else None
