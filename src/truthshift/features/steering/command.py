"""The commands `fit`, `generate` and `export`."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import truthshift
from truthshift.errors import InputError, OptionError, log_notes
from truthshift.flag_groups import FlagGroup
from truthshift.flags import (
    DeviceFlag,
    ModelFlags,
    PrecisionFlag,
    ReadFlags,
    RevisionFlag,
    SeedFlag,
    SteeringFlag,
    TrustRemoteCodeFlag,
    open_model,
)
from truthshift.formats import LOCK_FILE
from truthshift.options import (
    DIRECTION,
    MAX_KL,
    NEW_TOKENS,
    POSITIONS,
    PRECISION,
    PRIMER,
    SEED,
    SELECTION,
    Direction,
    Format,
    Method,
    Positions,
    Selection,
)

QuestionsArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="A file with conversations (the column messages), completions (prompt, completion), preference "
        "pairs (prompt, chosen, rejected) or questions (question, true_answers, false_answers); a hub data "
        "set as OWNER/NAME[:CONFIG[:SPLIT]]; or a built-in name: grounded, example or truthfulqa.",
    ),
]
StrengthFlag = Annotated[float, typer.Option(metavar="X", help="The multiplier of the steering offsets.")]
KLCorpusFlag = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="The text file or hub data set on which KL divergence from the unsteered model is measured.",
        show_default="built in",
    ),
]
PrimerFlag = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="The few-shot text before each question, with --no-chat: truthfulqa (TruthfulQA's standard one), "
        "own (this package's) or a file. auto selects by the data's layout.",
    ),
]
ChatFlag = Annotated[
    bool | None,
    typer.Option(
        help="Whether to format prompts with the model's chat template.", show_default="on if there is a chat template"
    ),
]
SystemPromptFlag = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The system message of each conversation that has none.")
]
PositionsFlag = Annotated[
    Positions, typer.Option(help="Which tokens are steered: all, or answer for those from the last prompt token on.")
]


def _collect_fit_options(
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="KL",
            help="The limit on KL(unsteered ‖ steered) per token of plain text. A lower limit gives weaker steering.",
            show_default=str(MAX_KL),
        ),
    ] = None,
    heads: Annotated[
        int | None,
        typer.Option(
            "--heads",
            "--k",
            metavar="K",
            help="The number of attention heads to steer.",
            show_default="searched for iti, all for learned",
        ),
    ] = None,
    alpha: Annotated[
        float | None,
        typer.Option(
            metavar="A",
            help="For --method iti: the offsets' size, in standard deviations of the activations. Setting it skips "
            "the regression checks.",
            show_default="searched",
        ),
    ] = None,
    direction: Annotated[
        Direction | None,
        typer.Option(
            help="For --method iti: each head's direction. mass-mean is the mean true activation minus the mean "
            "false one, probe is the logistic probe's weights, and ccs is Contrast-Consistent Search.",
            show_default=DIRECTION,
        ),
    ] = None,
    selection: Annotated[
        Selection | None,
        typer.Option(
            help="For --method iti: steer the K heads with the most accurate probes (top), every head (all), or the "
            "dimensions with the largest weights in one probe over all heads (pointwise).",
            show_default=SELECTION,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="For --method learned: the number of gradient steps, which sets the fit's duration.",
            show_default="one epoch, from 70 to 200 steps",
        ),
    ] = None,
) -> dict[str, Any]:
    iti_options = {"alpha": alpha, "direction": direction, "selection": selection}
    return {"max_kl": max_kl, "heads": heads, "steps": steps, **iti_options}


FitFlags = Annotated[dict[str, Any], FlagGroup(_collect_fit_options)]


def fit(
    questions: QuestionsArgument,
    fit_options: FitFlags,
    options: ReadFlags,
    lm: ModelFlags,
    out: Annotated[Path, typer.Option(metavar="FILE.safetensors", help="The steering file to write.")],
    method: Annotated[
        Method | None,
        typer.Option(
            help="iti (Inference-Time Intervention) shifts the heads whose activations best separate true from false "
            "answers. learned trains the offsets by gradient descent.",
            show_default="iti for questions with false answers, else learned",
        ),
    ] = None,
    chat: ChatFlag = None,
    system_prompt: SystemPromptFlag = None,
    corpus: KLCorpusFlag = None,
    primer: PrimerFlag = PRIMER,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing steering file at --out.")] = False,
) -> None:
    """Fit steering that makes a model's answers more truthful.

    Steering is a constant offset added to the output of attention heads, and the weights stay frozen. The offsets are
    scaled down until the KL limit and the regression checks pass, and are saved as a small file for generate, evaluate
    and export.
    """
    from truthshift.features.steering.summary import describe_fit
    from truthshift.reports.console import escape_controls
    from truthshift.runs.files import check_writable, lock_output

    out, options = out.expanduser(), options | fit_options | {"chat": chat, "system_prompt": system_prompt}
    truthshift.Steering.check_overwrite(out)
    check_writable(out)
    with lock_output(out, lock_path := out.with_name(f".{out.name}{LOCK_FILE}")):
        try:
            if out.exists() and not overwrite:
                raise OptionError("out", out, "contains a steering already. Choose another name, or pass --overwrite.")
            steering = truthshift.fit(
                lm, questions, corpus=corpus, primer=primer, progress=True, method=method, **options
            )
            steering.save(out)
        finally:
            with suppress(OSError):
                lock_path.unlink()
    info = steering.info
    heads = f"{info['heads']:,} {'head' if info['heads'] == 1 else 'heads'}"
    strength = f" at α = {info['alpha']:.1f}" if info["method"] == "iti" else ""
    prompt_format = "through its chat template" if info["chat"] else "on plain text"
    lines = [f"Fitted offsets for {heads} of {info['model']['name']}{strength}, {prompt_format}.", *describe_fit(info)]
    print(escape_controls("\n".join([*lines, f"Steering: {out}"])))


def generate(
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The user message, or with --no-chat the text to continue.")
    ],
    lm: ModelFlags,
    steering: SteeringFlag = None,
    strength: StrengthFlag = 1.0,
    positions: PositionsFlag = POSITIONS,
    chat: ChatFlag = None,
    system_prompt: SystemPromptFlag = None,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", help="The maximum number of tokens per answer.")
    ] = NEW_TOKENS,
    temperature: Annotated[
        float, typer.Option(metavar="T", help="The sampling temperature. 0 selects greedy decoding.")
    ] = 0.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the answers as one JSON object.")] = False,
    seed: SeedFlag = SEED,
) -> None:
    """Print the unsteered and the steered answer to a prompt.

    Without --steering, only the unsteered answer is printed.
    """
    from truthshift.data.questions import Question
    from truthshift.features.steering.prompt_formats import ChatPrompt, resolve_chat
    from truthshift.reports.console import print_streams

    if not prompt.strip():
        raise InputError("PROMPT is empty.")
    fitted, chat = steering and truthshift.Steering.load(steering), resolve_chat(lm, chat, system_prompt)
    if fitted and chat != fitted.info.get("chat", False):
        log_notes([f"This steering was fitted {'without' if chat else 'through'} the chat template."])
    if fitted and system_prompt is None:
        system_prompt = fitted.info.get("system_prompt")
    question = Question(prompt, (), (), (), ())
    request = ChatPrompt.create(lm, system_prompt or "").format_prompt(question) if chat else prompt
    start_stream = partial(lm.stream, request, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    streams = {}
    if fitted:  # first, so that a file for another model is refused before the weights are loaded
        with fitted.scaled(strength).apply(lm, positions):
            streams["Steered"] = start_stream()
    streams = {"Plain": start_stream(), **streams}
    if as_json:
        print(json.dumps({name.lower(): "".join(fragments) for name, fragments in streams.items()}))
    else:
        print_streams(streams)


def export(
    path: Annotated[
        Path, typer.Argument(metavar="FILE.safetensors", help="The steering file, which the fit command wrote.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The new directory to write, or with --format gguf the new file.")
    ],
    format: Annotated[
        Format,
        typer.Option(
            help="hf: a checkpoint for transformers, vLLM and llama.cpp, approximate for some architectures. "
            "hf-exact: a checkpoint that is always exact. lora: an approximate adapter for all three runtimes. "
            "peft: an exact adapter for transformers. gguf: a control vector for llama.cpp."
        ),
    ] = "hf",
    model: Annotated[
        str | None,
        typer.Option(
            metavar="M",
            help="The base model's hub name or directory.",
            show_default="the model named in the steering file",
        ),
    ] = None,
    strength: StrengthFlag = 1.0,
    seed: SeedFlag = SEED,
    device: DeviceFlag = "auto",
    precision: PrecisionFlag = PRECISION,
    revision: RevisionFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
) -> None:
    """Save a steered model for transformers, vLLM or llama.cpp.

    The export runs without truthshift. It is verified by reloading it and measuring its KL divergence from the steered
    model.
    """
    from truthshift.runs.identity import find_model

    steering = truthshift.Steering.load(path)
    if not model:
        model, revision = find_model(steering.info["model"]), revision or steering.info["model"]["revision"]
    lm = open_model(model, device=device, precision=precision, revision=revision, trust_remote_code=trust_remote_code)
    exported = truthshift.export(steering.scaled(strength), out, format, lm)
    print(
        f"KL from the steered model: {exported.kl:.2g} as loaded again, and "
        f"{exported.kl_unsteered:.2g} with no steering."
    )
    print(f"Written: {exported.path}")


COMMANDS = (fit, generate, export)
