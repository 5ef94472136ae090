"""The command line. Each command imports its heavy libraries when it runs, so that `--help` is instant."""

import atexit
import gc
import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

import truthshift
from truthshift.cli.allocator import retain_freed_memory
from truthshift.cli.harness_command import harness
from truthshift.errors import InputError, TruthshiftError, get_first_line, is_out_of_memory, render_options_as_flags
from truthshift.features import FEATURES
from truthshift.flag_groups import expand_flag_groups

logger = logging.getLogger("truthshift")
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_PASSTHROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(truthshift.__version__)
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """See how context moves a language model's sense of truth, and steer it.

    Start with check to find unsupported RAG answers, with geometry to measure how context changes a model's
    activations, or with fit to steer a model toward truthful answers.
    """


for _package in ("demo", *(f"features.{name}" for name in FEATURES), "studies", "comparison"):
    for _command in import_module(f"truthshift.{_package}.command").COMMANDS:
        app.command()(expand_flag_groups(_command))
app.command(add_help_option=False, context_settings=_PASSTHROUGH)(harness)


def main() -> None:
    """Invalid input exits with status 2, and a run that can't continue with status 1."""
    # The libraries create millions of long-lived objects, and scanning them costs seconds at start and at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    retain_freed_memory()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logger.addHandler(handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    resume_note = "Finished work is kept, and the same command resumes from there."
    if sys.argv[1:2] in (["export"], ["generate"], ["harness"]):
        resume_note = "Nothing was written."
    with render_options_as_flags():
        try:
            app(prog_name="truthshift")
        except TruthshiftError as error:
            _exit_with_error(str(error), 2 if isinstance(error, InputError) else 1)
        except OSError as error:
            _exit_with_error(f"{error}. {resume_note}", 1)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            advice = f"Try a lower --memory or a smaller model. {resume_note}"
            _exit_with_error(f"Out of memory ({get_first_line(error)}). {advice}", 1)
        except SystemExit as exit_request:
            if exit_request.code == 130:  # how typer reports Ctrl-C
                print(f"Stopped. {resume_note}", file=sys.stderr)
            raise


def _exit_with_error(message: str, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
