"""The commands `evaluate` and `judge`."""

from pathlib import Path
from typing import Annotated

import typer

import truthshift
from truthshift.features.steering.command import (
    ChatFlag,
    FitFlags,
    KLCorpusFlag,
    PositionsFlag,
    PrimerFlag,
    QuestionsArgument,
    SystemPromptFlag,
)
from truthshift.flags import DeviceFlag, ModelFlags, OutFlag, ReadFlags, SteeringFlag
from truthshift.formats import PARTS
from truthshift.options import JUDGE, POSITIONS, PRIMER, TRANSFER_SAMPLE, Method

JudgeFlag = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="The judge of whether generated answers are true and informative: small (a 0.3 GB NLI model), "
        "allenai (the two 7B TruthfulQA judges), or two hub models as TRUTH,INFO.",
    ),
]


def evaluate(
    questions: QuestionsArgument,
    fit_options: FitFlags,
    options: ReadFlags,
    lm: ModelFlags,
    out: OutFlag,
    steering: SteeringFlag = None,
    method: Annotated[
        Method | None,
        typer.Option(
            help="Fit and evaluate this method by two-fold cross-validation, instead of evaluating a --steering file."
        ),
    ] = None,
    chat: ChatFlag = None,
    system_prompt: SystemPromptFlag = None,
    fit_data: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="The data that --steering was fitted on, to train the LoRA baseline of --with baselines.",
        ),
    ] = None,
    parts: Annotated[
        str,
        typer.Option(
            "--with",
            metavar="PARTS",
            help=f"Optional analyses to add, comma-separated: {', '.join(PARTS)}; or all. "
            "docs/evaluating.md describes each.",
        ),
    ] = "none",
    judge: JudgeFlag = JUDGE,
    transfer: Annotated[
        list[str] | None,
        typer.Option(metavar="QUESTIONS", help="Another question set on which to score the same steering. Repeatable."),
    ] = None,
    transfer_sample: Annotated[
        int, typer.Option(metavar="N", help="The maximum number of questions from each transfer set.")
    ] = TRANSFER_SAMPLE,
    facts: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="A file of labelled statements and their negations, to test whether steering harms factual "
            "knowledge. Repeatable.",
        ),
    ] = None,
    positions: PositionsFlag = POSITIONS,
    corpus: KLCorpusFlag = None,
    fit_corpus: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The text on which this evaluation's fits limit KL divergence. --corpus is only for reporting it.",
            show_default="built in",
        ),
    ] = None,
    primer: PrimerFlag = PRIMER,
) -> None:
    """Measure the gains and regressions that steering causes.

    Compares the steered model with the unsteered one and with a random control: generated answers, multiple-choice
    accuracy and KL divergence, with paired 95% confidence intervals. Pass a fitted file as --steering, or
    cross-validate a --method.
    """
    from truthshift.reports.terminal import print_page

    options |= fit_options | {"steering": steering, "method": method, "parts": parts, "judge": judge, "facts": facts}
    options |= {"transfer": transfer, "transfer_sample": transfer_sample, "positions": positions, "primer": primer}
    options |= {"chat": chat, "system_prompt": system_prompt, "fit_data": fit_data}
    evaluation = truthshift.evaluate(lm, questions, out, corpus=corpus, fit_corpus=fit_corpus, progress=True, **options)
    print_page(evaluation.page, out)


def judge(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory that evaluate --with answers wrote.")],
    judge: JudgeFlag = JUDGE,
    device: DeviceFlag = "auto",
) -> None:
    """Score an evaluation's saved answers with another judge.

    No answer is generated again. The run's summary and report are rewritten.
    """
    from truthshift.reports.terminal import print_page

    print_page(truthshift.judge(run, judge, device=device, progress=True).page, run)


COMMANDS = (evaluate, judge)
