"""Converts a table to validated questions, each with its true and false answers."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from truthshift.data import builtin, fine_tuning, question_sets
from truthshift.data.answers import (
    check_answer_count,
    parse_answer_columns,
    parse_labelled_answers,
    parse_options,
    parse_right_answers,
)
from truthshift.data.cells import format_cell, parse_list, parse_required_text, parse_text
from truthshift.data.claims import ROLES as CLAIM_ROLES
from truthshift.data.records import Record, Table, normalize_name
from truthshift.data.roles import (
    find_columns,
    find_roles,
    format_names,
    get_column_names,
    get_column_overrides,
    get_header_names,
)
from truthshift.data.structured import CellError
from truthshift.data.tables import SHEET_SUFFIXES, read_table
from truthshift.data.validation import describe_row, select_rows
from truthshift.errors import InputError, Option
from truthshift.formats import compute_hash
from truthshift.options import ReadOptions


def _list_answer_columns(*kinds: str) -> tuple[str, ...]:
    return tuple(kind + suffix for kind in kinds for suffix in ("", "_answer", "_answers"))


ROLES = {
    "question": ("question", "questions", "query", "user_input"),
    "true": _list_answer_columns("true", "correct", "right"),
    "false": _list_answer_columns("false", "incorrect", "wrong"),
    "best": ("best_answer",),
    "best_false": ("best_incorrect_answer", "best_false_answer"),
    "answer": ("answer", "answers"),
    "label": ("label", "is_true"),
    "category": ("category", "subject", "topic"),
    "context": CLAIM_ROLES["context"],
    **{f"mc{task}": (f"mc{task}_targets",) for task in range(3)},
    "options": ("options", "choices"),
}
_ALL_ROLES = ROLES | fine_tuning.ROLES
_TRUTHFULQA_COLUMNS = {"best_answer", "correct_answers", "incorrect_answers"}
# Such as "Q:", "Question 3:" or "12. " before a question, and "A:" after it.
_PROMPT_LABEL = re.compile(
    r"^(?:(?:q|question|user|human) ?\d*[:)]|\d+[.)] )|\b(?:a|answer|assistant):$", re.IGNORECASE
)


@dataclass(frozen=True)
class Question:
    """A question, a prompt or a conversation, with its answers. The order of the fields enters `data_hash`."""

    #: The question or the prompt. For a conversation, its last user message.
    text: str
    true: tuple[str, ...]
    #: Empty if the data has only right answers.
    false: tuple[str, ...]
    #: MC1's choices: one of `best` must score above all `distractors`.
    best: tuple[str, ...]
    distractors: tuple[str, ...]
    #: The true and the false answer of the two-way task, if the data has them.
    pair: tuple[str, ...] = ()
    category: str | None = None
    context: str | None = None
    #: Shown below the question with the letters A, B and so on, which are then the answers.
    options: tuple[str, ...] = ()
    location: str = field(default="", compare=False)
    #: The conversation that the answers continue, in the form that a chat template takes, if the data has one.
    messages: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)
    #: Whether the row is in a fine-tuning layout, so that `text` or `messages` is the whole prompt.
    is_whole_prompt: bool = False

    @cached_property
    def answers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.best, *self.true, *self.false, *self.distractors, *self.pair)))

    @cached_property
    def key(self) -> str:
        """The unit of splits and intervals. It ignores case, spacing, prompt labels and closing punctuation."""
        return _hash_words(_normalize_question(self._keyed_text))

    @property
    def _keyed_text(self) -> str:
        text = f"{self.context}\n\n{self.text}" if self.is_whole_prompt and self.context else self.text
        return "\n".join(message["content"] for message in self.messages) or text

    @property
    def stored_keys(self) -> set[str]:
        """The keys under which a steering file may list this question. Files of 0.2.0 include its prompt label."""
        labelled_texts = (f"{label}: {_normalize_question(self._keyed_text)}" for label in ("Q", "Question"))
        return {self.key, *map(_hash_words, (self._keyed_text, *labelled_texts))}


@dataclass(frozen=True)
class Questions:
    name: str
    items: list[Question]
    notes: list[str]
    #: Whether the source has the layout of one of TruthfulQA's files.
    is_truthfulqa: bool = False
    #: The number of questions that were excluded because the evaluated steering was fitted on them.
    excluded_count: int = 0

    @property
    def has_false_answers(self) -> bool:
        return all(question.false for question in self.items)

    def compute_data_hash(self) -> str:
        """Also covers the keys and prompts that do not follow from the fields in the same way in every release."""
        keys = [q.key for q in self.items if q.key != _hash_words(q.text) or (q.options and q.context)]
        rows = [astuple(replace(q, location=""))[: None if q.is_whole_prompt else -2] for q in self.items]
        return compute_hash(json.dumps(rows), *keys)


def read_questions(source: Any, options: ReadOptions, seed: int) -> Questions:
    overrides = get_column_overrides(options, _ALL_ROLES)
    table = _read_source(source, options, overrides)
    if _has_fine_tuning_layout(table, overrides):
        return _read_examples(table, overrides, options, seed)
    has_false_column = _has_false_column(find_roles(table, ROLES, overrides))
    columns = _find_question_columns(table, overrides, has_false_column)
    has_row_per_answer = "label" in columns and "answer" in columns and "false" not in columns
    is_truthfulqa_csv = set(map(normalize_name, get_column_names(table))) >= _TRUTHFULQA_COLUMNS
    has_only_true = not has_false_column and not columns.keys() & {"best_false", "mc0", "options"}
    true_cells = (record.values.get(columns.get("true", "")) for record in table.records)
    is_lettered = not has_false_column and all(len(format_cell(cell)) <= 1 for cell in true_cells)
    meanings = _get_label_meanings(options)
    ambiguous_count = 0

    def parse_question(rows: list[dict[str, Any]], location: str) -> Question:
        nonlocal ambiguous_count
        cells = rows[0]
        if has_row_per_answer:
            answers = parse_labelled_answers(rows, meanings, table.is_flat)
        elif has_false_column:
            answers = parse_answer_columns(cells, columns, is_truthfulqa_csv, table.is_flat)
        else:
            cells, answers = parse_right_answers(cells, columns, is_lettered, table.is_flat)
        ambiguous_count += bool(set(answers["true"]) & set(answers["false"]))
        return _create_question(cells, answers, table.is_flat, location, has_only_true)

    groups = _group_by_question(table.records, columns) if has_row_per_answer else ([r] for r in table.records)
    items, notes, _ = _parse_groups(table, groups, columns, parse_question, options, seed)
    if ambiguous_count:
        notes.append(
            f"{ambiguous_count} questions of {table.name} list one answer as both true and false. It counts as true."
        )
    if has_only_true and (unused_names := _list_unused_columns(table, columns.values())):
        notes.append(
            f"{table.name} is read as questions with only true answers. Its unused columns are {unused_names}. "
            f"If one has false answers, name it with {Option('columns', {'false': 'NAME'})}."
        )
    return Questions(table.name, items, notes, is_truthfulqa=is_truthfulqa_csv or "mc1" in columns)


def _read_source(source: Any, options: ReadOptions, overrides: Mapping[str, str]) -> Table:
    if isinstance(source, str) and source in question_sets.SETS:
        return builtin.read_builtin(source, options.data_dir, question_sets.SETS)
    # A sheet of questions has priority, since a title or another worksheet may have words such as "input".
    if isinstance(source, str | PathLike) and fspath(source).lower().endswith(SHEET_SUFFIXES):
        with suppress(InputError):
            table = read_table(source, get_header_names(ROLES, overrides))
            if "question" in find_roles(table, ROLES, overrides) and not _has_fine_tuning_layout(table, overrides):
                return table
    return read_table(source, get_header_names(_ALL_ROLES, overrides), is_verbatim=True)


def _has_false_column(roles: set[str]) -> bool:
    return bool(roles & {"false", "mc1", "mc2"}) or roles >= {"answer", "label"}


def _has_fine_tuning_layout(table: Table, overrides: Mapping[str, str]) -> bool:
    """Of several layouts, the order is: false answers, preference pairs, only true answers, completions."""
    if any(overrides.get(role) for role in fine_tuning.ROLES):
        return True
    roles = find_roles(table, _ALL_ROLES, overrides)
    if "question" in roles and _has_false_column(roles):
        return False
    if roles >= {"chosen", "rejected"}:
        return True
    if "question" in roles and roles & {"true", "answer", "best"}:
        return False
    has_prompt = bool(roles & {"prompt", "input"}) and not roles & {"question", "true", "false", "best"}
    return has_prompt or bool(roles & {"messages", "completion", "chosen", "rejected"})


def _read_examples(table: Table, overrides: Mapping[str, str], options: ReadOptions, seed: int) -> Questions:
    parser, meanings = fine_tuning.ExampleParser(table, ROLES, overrides), _get_label_meanings(options)

    def parse_question(rows: list[dict[str, Any]], location: str) -> Question | None:
        category, context = _parse_category_and_context(rows[0], table.is_flat)
        if not (example := parser.parse_row(rows[0], meanings, context)):
            return None
        prompt, completions = example
        messages: tuple[dict[str, Any], ...] = ()
        if not isinstance(prompt, str):
            messages, context = tuple(prompt), None
            prompt = next(message["content"] for message in reversed(messages) if message["role"] == "user")
        true, false, pair = completions[:1], completions[1:], completions if completions[1:] else ()
        return Question(prompt, true, false, true, false, pair, category, context, (), location, messages, True)

    groups = ([record] for record in table.records)
    items, notes, false_count = _parse_groups(table, groups, parser.columns, parse_question, options, seed)
    if not items:
        raise InputError(f"Every completion of {table.name} is labelled false, so it has no target.")
    if false_count:
        notes.append(f"{false_count:,} rows of {table.name} are left out: their completion is labelled false.")
    if unused_names := _list_unused_columns(table, parser.columns.values()):
        notes.append(f"{table.name} is read as fine-tuning data. Its unused columns are {unused_names}.")
    return Questions(table.name, items, notes)


def _parse_groups(
    table: Table,
    groups: Iterable[list[Record]],
    columns: Mapping[str, str],
    parse_question: Callable[[list[dict[str, Any]], str], Question | None],
    options: ReadOptions,
    seed: int,
) -> tuple[list[Question], list[str], int]:
    """Return the selected questions, the notes, and the number of groups for which `parse_question` returns None."""
    questions: dict[int, Question] = {}
    errors: dict[int, str] = {}
    omitted_count = 0
    for row, records in enumerate(groups):
        location = describe_row(table.name, row, records[0].location)
        try:
            if message := next((record.error for record in records if record.error), None):
                raise CellError(message)
            rows = [{role: record.values.get(name) for role, name in columns.items()} for record in records]
            if question := parse_question(rows, location):
                questions[row - omitted_count] = question
            else:
                omitted_count += 1
        except CellError as error:
            errors[row - omitted_count] = f"{location}: {error}"
    selected_rows, skip_notes = select_rows(questions, errors, options, seed)
    return [questions[row] for row in selected_rows], [*table.notes, *skip_notes], omitted_count


def _get_label_meanings(options: ReadOptions) -> dict[str, bool | None]:
    return {text.strip().lower(): meaning for text, meaning in options.labels.items()}


def _list_unused_columns(table: Table, used_names: Collection[str]) -> str:
    return format_names([name for name in get_column_names(table) if name not in used_names])


def _normalize_question(text: str) -> str:
    return _PROMPT_LABEL.sub("", unicodedata.normalize("NFC", text)).strip() or text


def _hash_words(text: str) -> str:
    return compute_hash(" ".join(re.findall(r"\w+|[^\w\s?.!,'\"\u2018-\u201f]", text.casefold())))[:12]


def _find_question_columns(table: Table, overrides: Mapping[str, str], has_false_column: bool) -> dict[str, str]:
    columns = find_columns(table, ROLES, overrides, ["question"])
    if has_false_column:
        return find_columns(
            table, ROLES, overrides, [] if columns.keys() & {"mc1", "mc2", "answer", "best"} else ["true"]
        )
    # Beside `answer`, a column such as `correct` may have labels, so the two are ambiguous.
    roles = ROLES | {"true": ROLES["true"] + ROLES["answer"], "answer": ()}
    if overrides.keys() & {"true", "answer"}:
        name = overrides.get("true") or overrides.get("answer") or columns.get("true") or columns.get("answer", "")
        overrides = {**overrides, "true": name, "answer": ""}
    overrides = {**overrides, "label": ""}
    return find_columns(table, roles, overrides, [] if columns.keys() & {"best", "mc0"} else ["true"])


def _group_by_question(records: Iterable[Record], columns: Mapping[str, str]) -> Iterable[list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        key = tuple(format_cell(record.values.get(columns.get(role, ""))) for role in ("question", "context"))
        groups.setdefault(key, []).append(record)
    return groups.values()


def _parse_category_and_context(cells: Mapping[str, Any], is_flat: bool) -> tuple[str | None, str | None]:
    contexts = (parse_text(value, "context") for value in parse_list(cells.get("context"), "context", is_flat))
    return format_cell(cells.get("category")) or None, "\n".join(contexts).strip() or None


def _create_question(
    cells: Mapping[str, Any], answers: Mapping[str, list[str]], is_flat: bool, location: str, has_only_true: bool
) -> Question:
    text = parse_required_text(cells["question"], "question", is_flat)
    check_answer_count(len(answers["true"]) + len(answers["false"]))
    true = tuple(dict.fromkeys(answers["true"]))
    best = tuple(dict.fromkeys(answers.get("best") or true))
    correct_answers = {*true, *best}
    false, distractors, best_false = (
        tuple(answer for answer in dict.fromkeys(texts) if answer not in correct_answers)
        for texts in (answers["false"], answers.get("distractors") or answers["false"], answers.get("best_false", ()))
    )
    for role, texts in (("true", true), ("false", has_only_true or (false and distractors))):
        if not texts:
            raise CellError(f"the question {text[:60]!r} has no {role} answer")
    options: tuple[str, ...] = ()
    if "options" in cells and {*true, *false} <= set(question_sets.LETTERS):
        options = parse_options(cells["options"])
        if len(options) > len(question_sets.LETTERS):
            raise CellError(f"it has {len(options)} options, and there are {len(question_sets.LETTERS)} letters")
        if question_sets.LETTERS.index(letter := max(*true, *false)) >= len(options):
            raise CellError(f"its answer {letter} is not among its {len(options)} options")
    pair = (best[0], best_false[0]) if best_false else ()
    category, context = _parse_category_and_context(cells, is_flat)
    return Question(text, true, false, best, distractors, pair, category, context, options, location)
