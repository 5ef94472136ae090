"""docs/reference.md matches the source, and describes every command, option and public name."""

import ast
import importlib.util
from pathlib import Path

import pytest

import truthshift

GENERATOR_PATH = Path(__file__).parents[1] / "docs/generate_reference.py"


@pytest.fixture(scope="module")
def generator():
    specification = importlib.util.spec_from_file_location("generate_reference", GENERATOR_PATH)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def reference(generator):
    return generator.render_reference()


def test_reference_is_up_to_date(generator, reference):
    is_up_to_date = generator.REFERENCE_PATH.read_text(encoding="utf-8") == reference
    assert is_up_to_date, "docs/reference.md is stale. Run `make reference`."


def test_everything_has_a_description(generator, reference):
    sections = [section for section in reference.split("\n### ") if generator.MISSING_DESCRIPTION in section]
    headings = [section.splitlines()[0] for section in sections]
    assert not headings, "Add a help string, a docstring or a `#:` comment, or extend INTERNAL_MEMBERS."


def test_every_public_name_has_a_section(reference):
    names = {line.split()[-1] for line in reference.splitlines() if line.startswith(("### Function", "### Class"))}
    assert set(truthshift.__all__) <= names


def test_every_keyword_option_is_a_listed_field(generator):
    modules = generator.RELATED_CLASSES | generator.list_public_names()
    for keywords_name, class_names in generator.KEYWORD_CLASSES.items():
        classes = [generator.find_definition(modules[name], name)[1] for name in class_names]
        fields = {generator.get_name(member) for node in classes for member in generator.list_members(node)}
        _, keywords_type = generator.find_definition(modules[class_names[0]], keywords_name)
        assert {node.target.id for node in keywords_type.body if isinstance(node, ast.AnnAssign)} <= fields


def test_output_is_independent_of_the_terminal_width(generator, reference, monkeypatch):
    monkeypatch.setenv("COLUMNS", "37")
    assert generator.render_reference() == reference
