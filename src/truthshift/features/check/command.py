"""The command that checks a RAG log."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import truthshift
from truthshift.errors import InputError, OptionError, TruthshiftError, log_notes
from truthshift.flag_groups import FlagGroup
from truthshift.flags import ReadFlags, open_model
from truthshift.options import CHECK_MODEL, ReadOptions

if TYPE_CHECKING:
    from truthshift.features.check.result import CheckRun

_PREVIEW_RECORDS, _PREVIEW_PASSAGES, _PREVIEW_CHARACTERS = 3, 5, 160


def check(
    log: Annotated[
        str,
        typer.Argument(
            metavar="LOG",
            help="A file with the columns question, answer and contexts, or a log as Ragas, DeepEval, LangChain, "
            "LlamaIndex, Haystack, Langfuse or the OpenAI API saves it.",
        ),
    ],
    options: ReadFlags,
    create_model: Annotated[Any, FlagGroup(open_model, defaults={"model": CHECK_MODEL}, is_deferred=True)],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="The run directory, for the tables and report.html. Required unless --dry-run is given."
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The calibration that converts activations to probabilities: an earlier run's "
            "calibration.safetensors, or default for the model's default without a refit.",
            show_default="the model's default, refitted on the log's labels if there are enough",
        ),
    ] = None,
    max_unsupported_rate: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="Exit with status 1 if a larger fraction of the answers is unsupported."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print how the first records are parsed, and exit without loading a model."),
    ] = False,
) -> None:
    """Find sentences of RAG answers that the passages don't support.

    Gives each answer and each sentence a probability of being unsupported, prints the worst answers, and writes a
    report. Needs no labels. --model only scores the answers, and need not be the model that wrote them.
    """
    if max_unsupported_rate is not None and not 0 <= max_unsupported_rate <= 1:
        raise OptionError("max_unsupported_rate", max_unsupported_rate, "must be a fraction from 0 to 1.")
    if dry_run:
        _print_preview(log, **options)
        return
    if out is None:
        raise InputError("Name a run directory with --out.")
    run = truthshift.check_answers(create_model(), log, out, calibration=calibration, progress=True, **options)
    _print_run(run, out)
    if max_unsupported_rate is None:
        return
    if run.unsupported_rate is None:
        raise TruthshiftError("--max-unsupported-rate can't be checked, since the calibration gives no labels.")
    if run.sentences.empty:
        raise TruthshiftError("--max-unsupported-rate can't be checked, since every answer is empty.")
    if run.unsupported_rate > max_unsupported_rate:
        limit = f"--max-unsupported-rate {max_unsupported_rate:g}"
        raise TruthshiftError(f"The unsupported rate is {run.unsupported_rate:.4g}, above {limit}.")


def _print_run(run: "CheckRun", out: Path) -> None:
    from truthshift.features.check.page import list_worst_answers
    from truthshift.reports.terminal import print_page, print_table

    if len(worst := list_worst_answers(run.answers, run.sentences, run.manifest)):
        print_table("The worst answers", worst)
    print_page(run.page, out)


def _print_preview(source: str, seed: int, **options: Any) -> None:
    from truthshift.data.logs import read_log
    from truthshift.data.sentences import split_sentences
    from truthshift.features.check.grading import SUPPORTED, UNSUPPORTED
    from truthshift.reports.console import escape_controls
    from truthshift.reports.formatting import format_count, shorten_text

    log = read_log(source, ReadOptions(**options), seed)
    log_notes(log.notes)
    lines = [f"{log.name}: {format_count(len(log.records), 'record')}, layout: {log.layout}"]
    lines.append(", ".join(f"{role} from {path!r}" for role, path in log.columns.items()))
    for index, record in list(log.records.items())[:_PREVIEW_RECORDS]:
        fields = {
            "id": str(log.user_columns.at[index, log.id_column]) if log.id_column else None,
            "question": record.question or "(none)",
            f"answer, {format_count(len(split_sentences(record.answer)), 'sentence')}": record.answer,
            "label": {True: UNSUPPORTED, False: SUPPORTED, None: None}[record.is_unsupported],
            "passages": str(len(record.passages)),
        } | {f"passage {i}": text or "(blank, skipped)" for i, text in enumerate(record.passages[:_PREVIEW_PASSAGES])}
        lines += ["", log.describe_record(index)]
        lines += [f"  {k}: {shorten_text(v, _PREVIEW_CHARACTERS)}" for k, v in fields.items() if v is not None]
    print(escape_controls("\n".join(lines)))


COMMANDS = (check,)
