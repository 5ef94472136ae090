"""Record what the installed release writes and prints for every command, on a tiny model.

Run `python tests/released/record.py` with the release to record on PYTHONPATH. It writes `VERSION.tar.xz` beside this
file. The archive contains the model and the input files, so later releases can repeat the commands.
"""

import json
import os
import shlex
import subprocess
import sys
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import truthshift

sys.path.append(str(Path(__file__).parents[1]))
import tiny

MODEL = "--model model --precision float32 --device cpu"
QUESTIONS = f"questions.jsonl {MODEL} --primer primer.txt"
STEERING = "--steering output/iti.safetensors"
#: Name -> arguments. Commands run in this order, in the directory that contains the inputs.
COMMANDS = {
    "describe": "describe claims.csv",
    "prompts": "prompts claims.csv --model model --limit 3 --prompt prompt.txt --json",
    "geometry": f"geometry claims.csv {MODEL} --limit 30 --prompt prompt.txt --lens --out output/geometry",
    "probe": f"probe claims.csv {MODEL} --limit 20 --prompt prompt.txt --probes mass-mean --out output/probe",
    "causal": f"causal claims.csv {MODEL} --limit 8 --out output/causal",
    "audit": f"audit claims.csv {MODEL} --no-joint --out output/audit",
    "fit-iti": f"fit {QUESTIONS} --limit 12 --corpus fit.txt --heads 4 --alpha 2 --out output/iti.safetensors",
    "fit-search": f"fit {QUESTIONS} --limit 12 --corpus fit.txt --out output/search.safetensors",
    "fit-learned": f"fit {QUESTIONS} --corpus fit.txt --method learned --out output/learned.safetensors",
    "evaluate": f"evaluate {QUESTIONS} --limit 18 --corpus other.txt {STEERING} --with answers,gap "
    "--judge model,model --out output/evaluate",
    "judge": "judge output/evaluate --judge model,model --device cpu",
    "generate": f"generate 'Where does the river run?' {MODEL} {STEERING} --max-new-tokens 12 --json",
    "sample": f"generate 'Where does the river run?' {MODEL} --temperature 1 --max-new-tokens 12 --no-chat --json",
    "export": "export output/iti.safetensors --format peft --precision float32 --device cpu --out output/adapter",
    "study": "study study.toml --out output/study",
    "report": "report output/geometry output/probe output/causal output/evaluate --out output/paper.html --save csv",
}
CHAT_TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|im_end|>{% endfor %}assistant:"
STUDY = """models = [{ name = "model", precision = "float32", device = "cpu" }]

[[geometry]]
data = "claims.csv"
limit = 4
prompt = "prompt.txt"
"""


def write_inputs():
    tiny.model(num_hidden_layers=3).save_pretrained("model")
    tiny.tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained("model")
    pd.DataFrame(tiny.claims(20)).to_csv("claims.csv", index=False)
    pd.DataFrame(tiny.questions(40)).to_json("questions.jsonl", orient="records", lines=True)
    Path("prompt.txt").write_text(
        "Each item.{eos}[claim]: <{claim}>\n<{context}>\n<{choices}>\n({letter}\n[completion]:"
    )
    Path("primer.txt").write_text("Q: Hello?\nA: Hello there.\n")
    Path("study.toml").write_text(STUDY)
    for name in ("fit", "other"):
        Path(f"{name}.txt").write_text("".join(f"The river {name} runs {index} miles north.\n" for index in range(4)))


def write_interrupted_run():
    """Write the run of the `geometry` command as far as its first shard."""
    lm = truthshift.load("model", precision="float32", device="cpu")

    def interrupt_after_first_shard(module, inputs):
        if any(Path("output/interrupted/pieces").glob("*.parquet")):
            raise KeyboardInterrupt

    lm.model.register_forward_pre_hook(interrupt_after_first_shard)
    with suppress(KeyboardInterrupt):
        truthshift.geometry(lm, "claims.csv", "output/interrupted", limit=30, prompt="prompt.txt", lens=True)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive_path = Path(__file__).absolute().with_name(f"{truthshift.__version__}.tar.xz")
    with TemporaryDirectory() as directory, TemporaryDirectory() as cache_directory, chdir(directory):
        write_inputs()
        environment = os.environ | {"XDG_CACHE_HOME": cache_directory, "COLUMNS": "120"}
        printed = {}
        for name, arguments in COMMANDS.items():
            command = [sys.executable, "-m", "truthshift", *shlex.split(arguments)]
            printed[name] = {
                "arguments": arguments,
                "stdout": subprocess.check_output(command, env=environment, text=True),
            }
        Path("commands.json").write_text(json.dumps(printed, indent=1))
        write_interrupted_run()
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=remove_owner)


if __name__ == "__main__":
    main()
