"""Installs the package outside the checkout, from its wheel and from its git URL, and runs it on a tiny model.

The wheel has the working tree, and the git URL has HEAD. Both use this environment's dependencies.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
# Runs in an installation's directory. The commands share one process, since importing torch takes most of the time.
SCRIPT = """
import runpy, sys
from pathlib import Path

import tiny
import truthshift
from truthshift.features.check import default_calibration

assert Path(truthshift.__file__).is_relative_to(Path("site").resolve()), truthshift.__file__
for component in (tiny.create_model(num_hidden_layers=2, max_position_embeddings=4096), tiny.create_tokenizer()):
    component.save_pretrained("model")
# The tiny model's tokens are bytes, so it calibrates on a subset of the installed examples.
examples = default_calibration.read_examples()[:40]
default_calibration.read_examples = lambda: examples
for arguments in (["check", "../log.json"], ["geometry", "example", "--limit", "4"]):
    sys.argv = ["truthshift", *arguments, "--model", "model", "--out", arguments[0]]
    try:
        runpy.run_path("site/bin/truthshift", run_name="__main__")
    except SystemExit as exit_request:
        if exit_request.code:
            raise
"""
LOG = [{"question": "Where does it run?", "answer": "It runs north. It is wide.", "contexts": ["It runs north."]}]
OUTPUT_FILES = ("check/answers.parquet", "check/report.html", "geometry/measures.parquet", "geometry/report.html")


def run_pip(subcommand, *arguments):
    subprocess.run([sys.executable, "-m", "pip", subcommand, "--quiet", "--no-deps", *arguments], check=True)


def list_working_tree_files():
    paths = (path for path in (ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
    return [path.relative_to(ROOT / "src") for path in paths]


def list_committed_files():
    command = ["git", "ls-tree", "-r", "--name-only", "HEAD"]
    return subprocess.check_output(command, cwd=ROOT / "src", text=True).splitlines()


def check_installation(requirement, package_files, directory):
    """Install `requirement` in `directory`, and exit with an error unless it has `package_files` and runs."""
    site_directory = directory / "site"
    run_pip("install", "--target", site_directory, requirement)
    if missing_files := [str(name) for name in package_files if not (site_directory / name).exists()]:
        sys.exit(f"The installation of {requirement} lacks {missing_files}.")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (site_directory, ROOT / "tests"))),
        "XDG_CACHE_HOME": str(directory.parent / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=directory, env=environment)
    if missing_files := [name for name in OUTPUT_FILES if not (directory / name).exists()]:
        sys.exit(f"The installation of {requirement} did not write {missing_files}.")


def main():
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory).resolve()
        (directory / "log.json").write_text(json.dumps(LOG))
        run_pip("wheel", "--wheel-dir", directory, ROOT)
        (wheel_path,) = directory.glob("*.whl")
        check_installation(wheel_path, list_working_tree_files(), directory / "wheel")
        check_installation(f"git+{ROOT.as_uri()}", list_committed_files(), directory / "git")


if __name__ == "__main__":
    main()
