"""Renders a template into one HTML file that contains its scripts, styles and data."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import vl_convert

from truthshift.runs.files import get_cache_directory, write_cache_file

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), Path(__file__).parents[1]]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
VEGA_LITE_VERSION = ".".join(alt.SCHEMA_VERSION.split(".")[:2])


@cache
def _get_chart_library() -> str:
    """Return Vega as one script. It is cached, since bundling takes over a second."""
    name = f"vega-{version('vl-convert-python')}-{VEGA_LITE_VERSION}.js"
    with suppress(OSError):
        return (get_cache_directory() / name).read_text("utf-8")
    script = vl_convert.javascript_bundle(vl_version=VEGA_LITE_VERSION)  # type: ignore[call-arg]
    write_cache_file(name, script)
    return script


def render_template(name: str, variables: Mapping[str, Any]) -> str:
    return _ENVIRONMENT.get_template(name).render(get_chart_library=_get_chart_library, **variables)
