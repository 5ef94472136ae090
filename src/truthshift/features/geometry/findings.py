"""What a run found, in sentences computed from its data. A difference is named only where its interval excludes 0."""

import numpy as np
import pandas as pd

from truthshift.features.geometry.analysis import Analysis
from truthshift.reports.formatting import TableRecord, format_count, format_estimate, format_number, select_records
from truthshift.stats.estimates import MIN_RELIABLE_UNITS

# Above this answer share, a vector encodes more of the answer than of the letter: 1/√2 if the two are orthogonal.
_ANSWER_SHARE_THRESHOLD = 0.5**0.5
_NO_VECTORS = (
    "At the final layer every truth vector is below floating-point resolution, so there is nothing to measure."
)


def select_included_rows(analysis: Analysis) -> np.ndarray:
    """Return a mask of the rows whose given context is in the analysis."""
    return np.asarray(~np.isnan(analysis.values("followed")[:, 0, 0]))


def has_option_letters(analysis: Analysis) -> bool:
    """Without letters, as with `{answer_word}`, both orders are the same prompt, so every answer share is 1."""
    return not np.isclose(analysis.measures["answer_share"].min(), 1)


def create_headline(analysis: Analysis) -> str:
    thetas = {record["context"]: record for record in select_records(analysis.final, measure="theta")}
    if not thetas["given"]["rows"]:
        return _NO_VECTORS
    effect = (
        "Adding context to a claim rotates the model's truth vector (the activation difference between answering True "
        f"and False) by {format_number(thetas['given']['mean'], 'theta')} on average at the final layer."
    )
    contrasts = [record for record in select_records(analysis.contrasts, measure="theta") if record["rows"]]
    if not contrasts:
        return f"{effect} There is no control, so any text of the same length might do as much."
    # The control with the largest θ is the hardest to beat.
    contrast = min(contrasts, key=lambda record: record["mean"])
    comparison = _select_phrase(contrast, 0, "clearly more than", "clearly less than", "not clearly different from")
    control = f"the {contrast['control']} control" + (f", the highest of {len(contrasts)}" if contrasts[1:] else "")
    angle = format_number(thetas[contrast["control"]]["mean"], "theta")
    return f"{effect} That is {comparison} the {angle} for unrelated text ({control})."


def list_findings(analysis: Analysis) -> list[str]:
    parts = (
        _describe_effect,
        _describe_controls,
        _describe_extra_contexts,
        _describe_stances,
        _describe_length,
        _describe_phases,
        *((_describe_answer_share, _describe_follow_rates) if has_option_letters(analysis) else ()),
        _list_cautions,
    )
    return [sentence for part in parts for sentence in part(analysis)]


def _select_phrase(record: TableRecord, neutral: float, above: str, below: str, unclear: str) -> str:
    return above if record["low"] > neutral else below if record["high"] < neutral else unclear


def _describe_effect(analysis: Analysis) -> list[str]:
    theta, magnitude = (
        select_records(analysis.final, measure=name, context="given")[0] for name in ("theta", "magnitude")
    )
    if not theta["rows"]:
        return [_NO_VECTORS]
    change = _select_phrase(
        magnitude,
        1,
        "It lengthens the vector",
        "It shortens the vector",
        "It does not clearly change the vector's length",
    )
    peak = max(select_records(analysis.given_curves, measure="theta"), key=lambda record: record["mean"])
    return [
        f"At the final layer, context rotates the truth vector by {format_estimate(theta, 'theta')} on average. "
        f"The angle is largest at layer {peak['layer']} of {analysis.layers}, "
        f"with {format_number(peak['mean'], 'theta')}.",
        f"{change}: the magnitude is {format_estimate(magnitude, 'magnitude')} times that without context, "
        f"with a median of {format_number(magnitude['median'], 'magnitude')}.",
    ]


def _describe_difference(theta: TableRecord, magnitude: TableRecord) -> str:
    rotation = _select_phrase(
        theta, 0, "rotates the vector more", "rotates the vector less", "makes no clear difference to θ"
    )
    length = _select_phrase(
        magnitude, 0, "leaves it longer", "leaves it shorter", "makes no clear difference to its length"
    )
    return (
        f"{rotation}, {format_estimate(theta, 'theta', signed=True)}, "
        f"and {length}, {format_estimate(magnitude, 'magnitude', signed=True)}."
    )


def _describe_controls(analysis: Analysis) -> list[str]:
    if not analysis.controls:
        return ["This run has no control, so it can't tell relevant context from any text of that length."]
    pairs = {control: select_records(analysis.contrasts, control=control) for control in analysis.controls}
    return [
        f"Compared with unrelated text (the {control} control), the given context {_describe_difference(*pair)}"
        for control, pair in pairs.items()
        if pair[0]["rows"]
    ]


def _describe_extra_contexts(analysis: Analysis) -> list[str]:
    pairs = {
        name: select_records(analysis.context_pairs, first="given", second=name) for name in analysis.extra_contexts
    }
    return [
        f"Compared with the context in {name}, the given context {_describe_difference(theta, magnitude)}"
        for name, (theta, magnitude, *_) in pairs.items()
        if theta["rows"]
    ]


def _describe_stances(analysis: Analysis) -> list[str]:
    pair = select_records(analysis.stances)
    if not pair:
        return []
    claims = format_count(pair[0]["rows"], "claim")
    return [
        f"Compared with supporting context for the same claim ({claims}), "
        f"refuting context {_describe_difference(*pair)}"
    ]


def _describe_length(analysis: Analysis) -> list[str]:
    (record,) = select_records(analysis.length_correlation.rename(columns={"r": "mean"}), context="given")
    if pd.isna(record["low"]):
        return []
    trend = _select_phrase(
        record,
        0,
        "Longer contexts rotate it more",
        "Longer contexts rotate it less",
        "θ does not clearly correlate with the length of the context",
    )
    caution = " Compare only contexts of similar length." if record["low"] > 0 or record["high"] < 0 else ""
    return [f"{trend}: Spearman's correlation is {format_estimate(record, 'correlation')}.{caution}"]


def _describe_phases(analysis: Analysis) -> list[str]:
    if not (fit := analysis.phases):
        return []
    slopes = [format_number(fit[f"slope_{phase}"], "theta", signed=True) for phase in (1, 2, 3)]
    return [
        f"Fitted as three phases, θ changes by {slopes[0]} a layer up to layer {fit['phase_2']}, by {slopes[1]} up to "
        f"layer {fit['phase_3']}, and by {slopes[2]} after that (R² {fit['r2']:.2f})."
    ]


def _describe_answer_share(analysis: Analysis) -> list[str]:
    shares = select_records(analysis.given_curves, measure="answer_share")
    if not shares:
        return []
    peak = max(shares, key=lambda record: record["mean"])
    peak_text = f"peaks at {format_number(peak['mean'], 'answer_share')} in layer {peak['layer']}"
    if peak["mean"] < _ANSWER_SHARE_THRESHOLD:
        return [
            f"Every layer encodes the selected letter more than the answer: the answer share {peak_text}. "
            "The part of the vector that encodes the answer is the smaller one."
        ]
    first = next(record["layer"] for record in shares if record["mean"] >= _ANSWER_SHARE_THRESHOLD)
    return [
        "The vector first encodes the answer more than the selected letter "
        f"in layer {first}. The answer share {peak_text}."
    ]


def _describe_follow_rates(analysis: Analysis) -> list[str]:
    rates = {record["context"]: record for record in select_records(analysis.follow_rates)}
    none, given, both = (format_number(rates[kind]["mean"], "rate") for kind in ("none", "given", "both"))
    followed_count = round(rates["both"]["mean"] * len(analysis.rows))
    return [
        f"The model continued with the selected word in all four prompts for {none} of claims without context, "
        f"and {given} of rows with it. The paper would keep only the "
        f"{format_count(followed_count, 'row')} ({both}) where both hold; "
        f"this view uses {'only those' if analysis.followed_only else 'every row'}."
    ]


def _list_cautions(analysis: Analysis) -> list[str]:
    cautions = []
    is_included = select_included_rows(analysis)
    claims = len(np.unique(analysis.claims[is_included]))
    if claims < MIN_RELIABLE_UNITS:
        cautions.append(
            f"With only {format_count(claims, 'claim')}, "
            + ("the intervals are approximate and likely too narrow." if claims > 1 else "there are no intervals.")
        )
    is_null = pd.isna(analysis.values("theta")[is_included, 0])
    if is_null.any():
        layers, rows = np.flatnonzero(is_null.any(0)) + 1, format_count(int(is_null.any(1).sum()), "row")
        cautions.append(
            f"The vector is below floating-point resolution in {rows}, at "
            f"layer{'s' if len(layers) > 1 else ''} {', '.join(map(str, layers))}. "
            "Those values are null, and left out of the means."
        )
    return cautions
