"""The command `demo`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import truthshift
from truthshift.flag_groups import FlagGroup
from truthshift.flags import open_model
from truthshift.options import CHECK_MODEL

_INPUT_PATHS = [Path(__file__).with_name(name) for name in ("rag-log.jsonl", "claims.csv", "prompt.txt")]


def demo(
    lm: Annotated["truthshift.LanguageModel", FlagGroup(open_model, defaults={"model": CHECK_MODEL})],
    out: Annotated[
        Path, typer.Option(metavar="DIRECTORY", help="Receives the two run directories, and copies of the inputs.")
    ] = Path("runs/demo"),
) -> None:
    """Run check and geometry on small built-in examples."""
    from truthshift.demo.printing import print_check, print_geometry

    log, claims, prompt = _INPUT_PATHS
    print_check(truthshift.check_answers(lm, log, out / "check", progress=True), out / "check")
    print_geometry(truthshift.geometry(lm, claims, out / "geometry", prompt=prompt, progress=True), out / "geometry")
    for path in _INPUT_PATHS:
        if not (out / path.name).exists():  # the user may have edited an earlier copy
            shutil.copyfile(path, out / path.name)
    print(f"\nThe inputs are model-written. {out} has copies to edit: {', '.join(path.name for path in _INPUT_PATHS)}")


COMMANDS = (demo,)
