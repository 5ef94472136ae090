"""The command `causal`."""

from typing import Annotated

import typer

import truthshift
from truthshift.flags import ClaimsArgument, ModelFlags, OutFlag, PromptFlag, ReadFlags


def causal(
    claims: ClaimsArgument,
    options: ReadFlags,
    lm: ModelFlags,
    out: OutFlag,
    strength: Annotated[
        float, typer.Option(metavar="X", help="The multiplier of the truth vector and of the random control.")
    ] = 1.0,
    prompt: PromptFlag = None,
) -> None:
    """Test whether adding a truth vector flips the model's answer.

    Asks the model whether each claim is true, adds one layer's mean truth vector to the residual stream against that
    answer, and reports the flip rate by layer. The control is a random vector of the same norm.
    """
    from truthshift.reports.terminal import print_page

    run = truthshift.causal(lm, claims, out, strength=strength, prompt=prompt, progress=True, **options)
    print_page(run.page, out)


COMMANDS = (causal,)
