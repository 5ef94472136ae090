"""A value of the wrong type in a study file is refused before any cell runs."""

import pytest

from truthshift import InputError
from truthshift.studies.grid import read_study


def read_job(directory, command, line):
    (directory / "study.toml").write_text(f'models = ["m"]\n[[{command}]]\ndata = "example"\n{line}\n')
    return read_study(directory / "study.toml")


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("audit", 'joint = "false"'),
        ("geometry", 'skip_bad_rows = "no"'),
        ("geometry", "limit = true"),
        ("geometry", "controls = false"),
        ("geometry", 'columns = "claim=text"'),
        ("causal", 'strength = "1.5"'),
    ],
)
def test_wrong_type_is_refused_by_its_key(tmp_path, command, line):
    with pytest.raises(InputError, match=f"has {line.split()[0]} = .* wrong type"):
        read_job(tmp_path, command, line)


@pytest.mark.parametrize("line", ["strength = 2", "prompt = { chat = true }", 'prompt = "a.txt"', "seed = [1]"])
def test_other_spellings_of_a_type_are_accepted(tmp_path, line):
    assert len(read_job(tmp_path, "causal", line)) == 1


@pytest.mark.parametrize("path", [r"C:\Users\data", r"D:\data"])
def test_windows_path_in_double_quotes_gets_advice(tmp_path, path):
    with pytest.raises(InputError, match="forward slashes"):
        read_job(tmp_path, "geometry", f'data_dir = "{path}"')
