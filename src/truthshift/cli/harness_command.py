"""The command `harness`."""

import sys

import typer

from truthshift.errors import require_extra


def harness(context: typer.Context) -> None:
    """Run lm-evaluation-harness tasks, with or without steering.

    All arguments go to lm-eval. Select this library's model with --model truthshift --model_args
    pretrained=M,steering=FILE. Needs the extra eval.
    """
    require_extra("lm_eval", "eval")
    from lm_eval.__main__ import cli_evaluate

    import truthshift.harness  # noqa: F401  (registers the model)

    sys.argv = ["truthshift harness", *context.args]
    cli_evaluate()
