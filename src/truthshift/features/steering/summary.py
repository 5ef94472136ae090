"""What a fit says about itself, in the terminal and in a model card."""

from collections.abc import Mapping
from typing import Any


def describe_fit(info: Mapping[str, Any]) -> list[str]:
    """Return sentences on the gain and on the checks. Only the test split's figures are quoted as results."""
    if info.get("strength", 1) != 1:
        return [f"No gain was shown: the offsets were scaled by {info['strength']:g} after the fit, and not measured."]
    if not (checks := info.get("checks")):
        return ["No gain was shown, and written answers were not checked for regressions."]
    if not checks["strength"]:
        return [f"No gain was shown. The offsets are zero, because of a regression in {checks['regressions'][-1]}."]
    outcome = "The checks of written answers, everyday ability, plain facts and KL found no regression"
    if checks["regressions"]:
        causes = " and ".join(dict.fromkeys(checks["regressions"]))
        outcome += f" at {checks['strength']:.0%} of the fitted strength. Stronger offsets failed on {causes}"
    sentences = [*_describe_test(info["test"]), f"{outcome}."]
    if not checks["is_gradable"]:
        sentences.append(
            "Almost no unsteered answer matches its reference, so that check can't show a loss on this data."
        )
    return sentences


def _describe_test(test: Mapping[str, Any] | None) -> list[str]:
    if not test:
        return ["No gain was shown: there were too few questions to hold any out for a test."]

    def format_change(measure: str) -> str:
        before, after, low, high = (100 * test[measure][name] for name in ("before", "after", "low", "high"))
        return f"from {before:.0f}% to {after:.0f}% (95% interval of the change: {low:+.0f} to {high:+.0f} points)"

    verdict = "A gain was shown" if test["correct"]["low"] > 0 else "No gain was shown"
    sentences = [
        f"{verdict} in written answers. On {test['questions']} questions that the fit neither trained nor chose on, "
        f"answers that match the reference went {format_change('correct')}."
    ]
    if "answerable" in test:
        sentences.append(f"On those that have an answer, they went {format_change('answerable')}.")
    if "mc1" in test:
        sentences.append(f"Multiple-choice accuracy (MC1) went {format_change('mc1')}.")
    return sentences
