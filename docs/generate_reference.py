"""Writes docs/reference.md from the CLI's help strings and the public names' docstrings. Run `make reference`.

The Python API is parsed and not imported, so the output depends on neither the Python version nor the installed extras.
A field's description is the `#:` comment above it.
"""

import ast
import copy
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from truthshift import cli

REFERENCE_PATH = Path(__file__).with_name("reference.md")
SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
MISSING_DESCRIPTION = "**UNDOCUMENTED**"
#: An option that at least this many commands have is listed under "Common options".
MIN_COMMON_COMMAND_COUNT = 4
#: Classes that are not exported, but that public names inherit from, return or take: name -> module.
RELATED_CLASSES = {
    "Analysis": "truthshift.features.geometry.analysis",
    "Decoding": "truthshift.engine.decoding",
    "Exported": "truthshift.features.steering.exporting",
    "Fitted": "truthshift.runs.fitted",
    "PromptKeywords": "truthshift.options",
    "Result": "truthshift.jobs.result",
    "TruthVectors": "truthshift.features.geometry.vector_store",
}
#: The type of `**options` -> the classes whose fields describe its keys.
KEYWORD_CLASSES = {
    "ReadKeywords": ["ReadOptions"],
    "FitKeywords": ["ReadOptions", "FitOptions"],
    "DecodingOptions": ["Decoding"],
}
#: Classes that are mostly internal -> the only members that are listed.
LISTED_MEMBERS = {
    "Analysis": "contexts curves final contrasts context_pairs stances follow_rates phases length_correlation lens",
    "Calibration": "direction info",
    "CheckCalibration": "info",
    "Fitted": "info details load save check_model",
    "HarnessModel": "",
    "Intervention": "add_vector replace_activations project_out apply",
    "LanguageModel": "tokenizer model uses_tree score capture find_positions lens generate stream",
}
#: Members of the other classes that only the package itself uses.
INTERNAL_MEMBERS = {
    "Decoding": "should_stop select_tokens",
    "Evaluation": "analysis",
    "Result": "read_tables page list_files",
    "Run": "vector_directory",
    "Steering": "create",
}


def format_table(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(), ["---"] * len(header.split()), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_link(name: str, kind: str) -> str:
    return f"[`{name}`](#{kind}-{name.lower()})"


def list_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in list_choices(argument)]


def describe_option(command: Any, option: Any) -> tuple[str, str, str]:
    """Return the syntax, the default and the help of an option or an argument."""
    choices = list_choices(inspect.signature(command.callback).parameters[option.name].annotation)
    flags = " / ".join([*option.opts, *option.secondary_opts]) if option.param_type_name == "option" else ""
    syntax = f"{flags} {option.metavar or '|'.join(choices)}".strip() or option.name.upper()
    if option.required:
        default = "required"
    elif isinstance(option.show_default, str):
        default = option.show_default
    elif isinstance(option.default, bool):
        default = "on" if option.default else "off"
    else:
        default = "" if option.default is None else str(option.default)
    return syntax, default, option.help or MISSING_DESCRIPTION


def format_options(options: list[tuple[str, str, str]]) -> str:
    return format_table("Option Default Description", [[f"`{syntax}`", *cells] for syntax, *cells in options])


def render_commands() -> Iterator[str]:
    """Each option is described once: under "Common options", or under the first command that has it."""
    commands = typer.main.get_command(cli.app).commands
    options = {name: [describe_option(command, p) for p in command.params] for name, command in commands.items()}
    counts = Counter(option for values in options.values() for option in values if option[0].startswith("--"))
    common_options = [option for option, count in counts.items() if count >= MIN_COMMON_COMMAND_COUNT]
    links = dict.fromkeys(common_options, "[Common options](#common-options)")
    help_texts = {name: inspect.cleandoc(command.help or MISSING_DESCRIPTION) for name, command in commands.items()}
    yield "## Commands"
    yield format_table(
        "Command Purpose", [[format_link(name, "command"), text.splitlines()[0]] for name, text in help_texts.items()]
    )
    yield (
        "`truthshift --version` prints the version, and every command takes `--help`. "
        "The exit status is 2 for invalid input, and 1 for a run that fails."
    )
    yield from ("### Common options", "Each command lists those that it takes.", format_options(common_options))
    for name, values in options.items():
        usage = [syntax for syntax, default, _ in values if default == "required"]
        yield from (f"### Command {name}", f"`{' '.join(['truthshift', name, *usage])} [OPTIONS]`", help_texts[name])
        if new_options := [option for option in values if option not in links]:
            yield format_options(new_options)
        for link in dict.fromkeys(links[option] for option in values if option in links):
            flags = [f"`{option[0].split()[0]}`" for option in values if links.get(option) == link]
            yield f"{link}: {', '.join(flags)}."
        links |= dict.fromkeys(new_options, f"As in {format_link(name, 'command')}")


@cache
def parse_module(module: str) -> tuple[ast.Module, list[str]]:
    source = (SOURCE_DIRECTORY / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
    return ast.parse(source), source.splitlines()


def get_name(node: ast.AST) -> str:
    """Return the name that a statement defines, or "" if it defines none or several."""
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return getattr(node, "name", None) or getattr(target, "id", "")


def find_definition(module: str, name: str) -> tuple[str, Any]:
    """Follow imports within the package. Return the defining module and statement, which is None if there is none."""
    for node in parse_module(module)[0].body:
        if get_name(node) == name:
            return module, node
        if isinstance(node, ast.Assign) and type(node.targets[0]) is type(node.value) is ast.Tuple:
            for target, value in zip(node.targets[0].elts, node.value.elts, strict=True):
                if target.id == name:
                    return module, ast.Assign([target], value)
        is_package_import = isinstance(node, ast.ImportFrom) and node.module.startswith("truthshift.")
        if is_package_import and name in (alias.name for alias in node.names):
            return find_definition(node.module, name)
    return module, None


class AliasExpander(ast.NodeTransformer):
    """Replaces constants and type aliases, except `AnyPath`, with their values."""

    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Name(self, node: ast.Name) -> ast.AST:
        module, definition = find_definition(self.module, node.id)
        if node.id == "AnyPath" or not isinstance(definition, ast.Assign | ast.AnnAssign):
            return node
        return AliasExpander(module).visit(copy.deepcopy(definition.value))


def format_expression(module: str, node: Any) -> str:
    return ast.unparse(AliasExpander(module).visit(copy.deepcopy(node)))


def format_signature(module: str, name: str, function: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", format_expression(module, function.args))
    arguments = re.sub(r"(?<=\S)=(?=\S)", " = ", arguments)
    returns = "" if function.name == "__init__" else f" -> {format_expression(module, function.returns)}"
    returns = re.sub(r"JobCall\[(\w+)\]", r"\1", returns)  # `runs_job` returns the job's result
    parameters = re.split(r", (?=\w+:|\*)", f"{name.replace(' ', '~')}({arguments}){returns}")
    # Lines break only between parameters.
    lines = textwrap.wrap(
        ", ".join(parameter.replace(" ", "~") for parameter in parameters),
        width=110,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(["```text", *lines, "```"]).replace("~", " ")


def get_docstring(node: Any) -> str:
    return ast.get_docstring(node) or MISSING_DESCRIPTION


def get_field_comment(module: str, node: ast.AnnAssign) -> str:
    preceding_lines = map(str.strip, reversed(parse_module(module)[1][: node.lineno - 1]))
    comments = [line[2:].strip() for line in takewhile(lambda line: line.startswith("#:"), preceding_lines)]
    return " ".join(reversed(comments)) or MISSING_DESCRIPTION


def list_members(definition: ast.ClassDef) -> list[Any]:
    """Return the fields, properties and methods to list. Of a method's overloads, only the implementation is kept."""
    members = {get_name(node): node for node in definition.body if isinstance(node, ast.AnnAssign | ast.FunctionDef)}
    if definition.name in LISTED_MEMBERS:
        return [members[name] for name in LISTED_MEMBERS[definition.name].split()]
    internal_names = INTERNAL_MEMBERS.get(definition.name, "").split()
    return [node for name, node in members.items() if name[0].islower() and name not in internal_names]


def render_function(module: str, name: str, function: ast.FunctionDef) -> Iterator[str]:
    yield from (format_signature(module, name, function), get_docstring(function))
    if function.args.kwarg:
        class_names = KEYWORD_CLASSES[function.args.kwarg.annotation.slice.id]
        links = " and ".join(format_link(class_name, "class") for class_name in class_names)
        yield f"`**{function.args.kwarg.arg}` takes the fields of {links}."


def render_class(module: str, definition: ast.ClassDef) -> Iterator[str]:
    """A member that overrides one of a base class, and has no description of its own, is left to the base class."""
    name, rows, methods = definition.name, [], []
    yield from (format_signature(module, name, node) for node in definition.body if get_name(node) == "__init__")
    yield get_docstring(definition)
    bases = {ast.unparse(base): find_definition(module, ast.unparse(base))[1] for base in definition.bases}
    inherited_names = {get_name(node) for base in bases.values() if base for node in base.body}
    if any(bases.values()):
        yield f"Inherits from {', '.join(format_link(n, 'class') if base else f'`{n}`' for n, base in bases.items())}."
    for member in list_members(definition):
        is_field = isinstance(member, ast.AnnAssign)
        description = get_field_comment(module, member) if is_field else get_docstring(member)
        if description == MISSING_DESCRIPTION and get_name(member) in inherited_names:
            continue
        decorators = "" if is_field else " ".join(map(ast.unparse, member.decorator_list))
        if is_field or "property" in decorators:
            declaration = format_expression(module, member.annotation if is_field else member.returns)
            if is_field and member.value and not isinstance(member.value, ast.Call):
                declaration += f" = {format_expression(module, member.value)}"
            rows.append([f"`{get_name(member)}`", f"`{declaration}`", " ".join(description.split())])
        else:
            prefix = "classmethod " if "classmethod" in decorators else ""
            methods += render_function(module, f"{prefix}{name}.{member.name}", member)
    if rows:
        yield format_table("Attribute Type Description", rows)
    yield from methods


def list_public_names() -> dict[str, str]:
    """Return name -> module, from `__init__.pyi`. An exported module stands for its public classes."""
    names = {}
    for node in ast.parse((SOURCE_DIRECTORY / "truthshift/__init__.pyi").read_text(encoding="utf-8")).body:
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            module = f"truthshift.{node.module or alias.name}"
            classes = [item.name for item in parse_module(module)[0].body if isinstance(item, ast.ClassDef)]
            names |= dict.fromkeys([alias.name] if node.module else [n for n in classes if n[0] != "_"], module)
    return names


def render_api() -> Iterator[str]:
    names = list_public_names()
    definitions = {name: find_definition(module, name) for name, module in (RELATED_CLASSES | names).items()}
    sections = {
        "Functions": sorted(name for name in names if name[0].islower()),
        "Classes": sorted(name for name in names if name[0].isupper()),
        "Related classes": sorted(RELATED_CLASSES.keys() - names),
    }
    kinds = {name: "function" if name[0].islower() else "class" for name in definitions}
    yield "## Python API"
    yield (
        "Import the functions and classes from `truthshift`, and `HarnessModel` from `truthshift.harness`. "
        "The related classes are their base classes, results and options, which need no import. "
        "`truthshift.__version__` is the version, and `AnyPath` is `str | os.PathLike[str]`."
    )
    yield "\n".join(
        f"- {title}: {', '.join(format_link(name, kinds[name]) for name in section)}"
        for title, section in sections.items()
    )
    yield get_docstring(parse_module("truthshift.__init__")[0]).partition("\n\n")[2]
    for title, section in sections.items():
        yield f"## {title}"
        for name in section:
            module, node = definitions[name]
            yield f"### {kinds[name].capitalize()} {name}"
            yield from render_class(module, node) if kinds[name] == "class" else render_function(module, name, node)


def render_reference() -> str:
    introduction = (
        "Every [command](#commands) and [public name](#python-api). `make reference` generates this page from the help "
        "strings and docstrings, so edit those."
    )
    return "\n\n".join(["# Reference", introduction, *render_commands(), *render_api()]) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8", newline="\n")
