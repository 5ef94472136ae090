"""Reads a study file into cells, each one run of one model on one data set."""

import inspect
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, is_typeddict

import truthshift
from truthshift.comparison.options import View
from truthshift.data.text_files import read_text
from truthshift.errors import InputError, OptionError
from truthshift.features import FEATURES
from truthshift.formats import MANIFEST_FILE, compute_hash
from truthshift.jobs.job import JobCall
from truthshift.options import SEED, ReadOptions, check_seed, parse_names
from truthshift.reports.items import SAVE_FORMATS

#: Command -> the function that creates its job.
JOB_FACTORIES: dict[str, Callable[..., JobCall[Any]]] = {
    name: inspect.unwrap(getattr(truthshift, function)) for name, function in FEATURES.items() if function
}
_MODEL_KEYS = ("name", "precision", "device", "memory", "revision")
_DIRECTORY_KEYS = {"name", "data_dir"}
_FILE_KEYS = {
    "test",
    "prompt",
    "template",
    "corpus",
    "fit_corpus",
    "fit_data",
    "primer",
    "steering",
    "calibration",
    "transfer",
    "facts",
}


@dataclass(frozen=True)
class Cell:
    command: str
    data: str
    options: Mapping[str, Any]
    #: The model's `name`, and how it is loaded.
    model: Mapping[str, Any]
    #: Whether its job has a list of seeds.
    has_seed_list: bool = False

    @property
    def key(self) -> str:
        """A hash of its settings."""
        settings = json.dumps([self.command, self.data, self.options, self.model], sort_keys=True, default=str)
        return compute_hash(settings)[:8]

    @property
    def pool_key(self) -> str:
        """Equal for the cells that a report pools."""
        options = {name: value for name, value in self.options.items() if name not in ("seed", "parts")}
        return replace(self, options=options).key

    @property
    def directory_name(self) -> str:
        suffix = f"-seed-{self.options['seed']}" if self.has_seed_list else ""
        return f"{_create_slug(self.model['name'])}/{self.command}-{_create_slug(self.data)}{suffix}"

    def hash_inputs(self) -> str:
        """Changes with any file that it names, and with the files of the model's or the data's directory."""
        paths = [self.model["name"], self.data, ReadOptions(data_dir=self.options.get("data_dir")).data_dir or ""]
        values = [value for name in sorted(_FILE_KEYS & self.options.keys()) for value in _as_list(self.options[name])]
        paths += [value.get("template") if isinstance(value, dict) else value for value in values]
        parts: list[str | bytes] = []
        for path in (Path(str(value)) for value in paths if value):
            parts.append(path.read_bytes() if _is_file(path) else b"")
            for file in sorted(path.rglob("*")) if path.is_absolute() else ():
                # A run directory may be below the data directory, and is not an input.
                if file.is_file() and not any((parent / MANIFEST_FILE).exists() for parent in file.parents):
                    parts.append(repr((file.name, file.stat().st_size, file.stat().st_mtime_ns)))
        return compute_hash(*parts)


def read_study(path: Path) -> list[Cell]:
    """In the order of `models`. Each [[COMMAND]] table is a job, and other keys are defaults for all jobs."""
    study = _read_toml(path)
    models = [model if isinstance(model, dict) else {"name": model} for model in _as_list(study.pop("models", []))]
    jobs = [
        (command, job) for command in list(study) if command in JOB_FACTORIES for job in _as_list(study.pop(command))
    ]
    _check_keys(
        study, set().union(*map(_get_keywords, JOB_FACTORIES)) | {"models", "report", *JOB_FACTORIES}, str(path)
    )
    if not models or not jobs:
        raise InputError(f'{path} needs models = ["NAME"], and at least one table such as [[geometry]] with its data.')
    cells: dict[str, Cell] = {}
    for model in models:
        _check_keys(model, set(_MODEL_KEYS), f"A model of {path}")
        if not isinstance(model.get("name"), str):
            raise InputError(f"A model of {path} has no name.")
        for command, data, options in _expand_jobs(jobs, study, path):
            cell = Cell(
                command,
                _resolve_path(data, path, _is_file),
                _resolve_paths(options, path),
                _resolve_paths(model, path),
            )
            cells |= {seed_cell.key: seed_cell for seed_cell in _expand_seeds(cell)}
    return list(cells.values())


def read_report_options(path: Path) -> dict[str, Any]:
    """Return the table [report], validated, as keywords of `report`."""
    options = _read_toml(path).get("report", {})
    if not isinstance(options, dict):
        raise InputError(f"{path} has report = {options!r}, which must be one table, [report].")
    _check_keys(options, {"save", *(field.name for field in fields(View))}, f"[report] in {path}")
    save_formats = parse_names("save", ",".join(map(str, _as_list(options.pop("save", [])))), SAVE_FORMATS)
    return asdict(View(**options)) | {"save": save_formats}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        has_backslash = re.search("hex value|Unescaped|Escaped", str(error))
        advice = " Write a Windows path with forward slashes, or in single quotes." if has_backslash else ""
        raise InputError(f"{path} is not TOML: {error}.{advice}") from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None


def _expand_seeds(cell: Cell) -> list[Cell]:
    seeds = cell.options.get("seed", SEED)
    if seeds == []:
        raise OptionError("seed", seeds, "must have at least one seed.")
    for seed in _as_list(seeds):
        check_seed(seed)
    if not isinstance(seeds, list):
        return [cell]
    return [replace(cell, options={**cell.options, "seed": seed}, has_seed_list=True) for seed in seeds]


def _expand_jobs(
    jobs: list[tuple[str, Any]], defaults: dict[str, Any], path: Path
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for command, job in jobs:
        known_keys = _get_keywords(command)
        options = {name: value for name, value in defaults.items() if name in known_keys} | (
            job if isinstance(job, dict) else {}
        )
        _check_keys(options, known_keys, f"[[{command}]] in {path}")
        for name, value in options.items():
            if not _has_type(value, known_keys[name]):
                advice = " Write numbers, true and false without quotes." if isinstance(value, str) else ""
                raise InputError(f"[[{command}]] in {path} has {name} = {value!r}, which is of the wrong type.{advice}")
        sets = _as_list(options.pop("data", []))
        if not sets or not all(isinstance(data, str) for data in sets):
            raise InputError(f"[[{command}]] in {path} needs data: a name or a file, or a list of them.")
        yield from ((command, data, options) for data in sets)


def _get_keywords(command: str) -> dict[str, Any]:
    """Return each key of a job, with its type. `data` and `seed` may be lists, and are validated separately."""
    parameters = inspect.signature(JOB_FACTORIES[command]).parameters
    types = {name: p.annotation for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY and name != "progress"}
    (keywords_type,) = get_args(parameters["options"].annotation)
    return {**types, **keywords_type.__annotations__, "data": Any, "seed": Any}


def _has_type(value: Any, annotation: Any) -> bool:
    """Compare only the outermost type, so that the string "false" is not taken for true."""
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType):
        return any(_has_type(value, member) for member in get_args(annotation))
    if origin in (int, float):
        return type(value) in (int, origin)
    if origin is Any or not isinstance(origin, type):
        return True
    return isinstance(value, dict if is_typeddict(origin) else origin)


def _check_keys(table: Mapping[str, Any], known_keys: Collection[str], location: str) -> None:
    if unknown_keys := table.keys() - set(known_keys):
        raise InputError(
            f"{location} has the key {min(unknown_keys)!r}, which is none of {', '.join(sorted(known_keys))}."
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # the text of a template can be too long for a file name
        return path.is_file()
    return False


def _resolve_path(value: Any, study: Path, exists: Callable[[Path], bool]) -> Any:
    """A path is taken from the study file's directory. Anything else is a name."""
    if isinstance(value, list):
        return [_resolve_path(item, study, exists) for item in value]
    if isinstance(value, dict):
        return _resolve_paths(value, study)
    path = study.parent / Path(str(value)).expanduser()
    return str(path.resolve()) if value and exists(path) else value


def _resolve_paths(table: Mapping[str, Any], study: Path) -> dict[str, Any]:
    path_checks = dict.fromkeys(_DIRECTORY_KEYS, Path.is_dir) | dict.fromkeys(_FILE_KEYS, _is_file)
    return {
        name: _resolve_path(value, study, path_checks[name]) if name in path_checks else value
        for name, value in table.items()
    }


def _create_slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(name).name.lower()).strip(".-") or "unnamed"
