"""Runs SmolLM3-3B with the authors' prompts, and prints our figures beside the paper's, as Markdown.

It resumes, so stop and start it freely. The authors' prompts and rephrased claims come from the reference data.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import LARGE, get_data_directory

import truthshift
from truthshift.data.claims import read_claims
from truthshift.prompting.plan import Plan
from truthshift.reports.formatting import MEASURE_NAMES, format_estimate, format_number, select_records
from truthshift.reports.items import format_markdown

# The SmolLM columns of Tables 2 and 6 (magnitude, TC-FNC, TNC-FC) and 10 (followed without and with context).
PUBLISHED = {
    "conflictqa-counter": (1.26, 1.31, 1.28, 0.9196, 0.8770),
    "conflictqa-parametric": (1.16, 1.19, 1.18, 0.9477, 0.7621),
    "druid-politifact": (1.15, 1.39, 1.39, 0.9727, 0.9074),
    "druid-sciencefeedback": (1.19, 1.40, 1.37, 0.8188, 0.7799),
    "druid-borderlines": (1.11, 1.18, 1.57, 0.9740, 0.9348),
    "mf2": (0.96, 1.26, 1.26, 0.9948, 0.9925),
    "lobbying-bill": (0.95, 1.09, 1.05, 1, 1),
    "lobbying-company": (1.00, 1.23, 1.10, 1, 1),
}
# Tables 3 and 4: given − control, for char, word, salad, wiki and shuffle.
CONTRASTS = {
    "conflictqa-counter": {"theta": (2.29, 2.06, 2.17, 4.94, 2.04), "magnitude": (0.35, 0.34, 0.37, 0.25, 0.23)},
    "druid-politifact": {"theta": (-4.80, 1.15, 0.14, 1.34, 0.41), "magnitude": (0.18, 0.20, 0.23, 0.11, 0.14)},
}
# The fields of each set's query, as its worked examples have them.
FIELDS = {
    "mf2": {"movie_name": "film", "claim": "claim", "synopsis": "context"},
    "lobbying-bill": {
        "claim": "claim",
        "company description": "company_description",
        "bill title": "bill_title",
        "bill summary": "context",
    },
    "lobbying-company": {"claim": "claim", "bill": "bill", "company description": "context"},
}
LOBBYING_CONTEXT = {"lobbying-bill": "bill_summary", "lobbying-company": "company_description"}


def get_template(name):
    examples = (get_data_directory() / "prompts" / f"{name.removeprefix('druid-')}.txt").read_text()
    fields = FIELDS.get(name, {"claim": "claim", "evidence": "context"})
    query = "".join(f"[{label}]: <{{{column}}}>\n" for label, column in fields.items())
    ending = "[choices]: <{choices}> \n[selected choice]: ({letter}\n[completion]:"
    return examples.replace("<|eot_id|>", "{eos}") + query + ending


def read_rows(name, prompt):
    """The rows with the authors' own wording of the claims, less their worked examples."""
    source, columns = name, {}
    if name.startswith("conflictqa"):
        source = get_data_directory() / "conflictqa" / f"{name.replace('-', '_')}.csv"
    elif name in LOBBYING_CONTEXT:
        source = get_data_directory() / "legalbench_corporate_lobbying/corporate_lobbying.csv"
        columns = {"context": LOBBYING_CONTEXT[name], "label": "answer"}
    claims = read_claims(source, truthshift.ReadOptions(columns=columns), seed=0)
    plan = Plan.create(None, claims, prompt=prompt, controls="none")
    return plan.claims.rows[["claim", "context", "label"]].join(claims.user_columns)


def run_set(lm, name, directory, rows, controls):
    prompt, claims = directory / f"{name}.txt", directory / f"{name}.parquet"
    prompt.write_text(get_template(name))
    read_rows(name, prompt).to_parquet(claims, index=False)
    return truthshift.geometry(
        lm, claims, directory / f"{name}-{controls}", prompt=prompt, controls=controls, sample=rows, progress=True
    )


def format_comparison(published, line, measure, signed=False):
    """The paper's value, marked where it falls outside our interval, and ours."""
    outside = not round(line["low"], 2) <= round(published, 2) <= round(line["high"], 2)
    return {
        "Paper": format_number(published, measure, signed) + " (outside)" * outside,
        "Ours": format_estimate(line, measure, signed),
    }


def tables(runs):
    ratios, rates, angles = [], [], []
    for name, run in runs.items():
        paper, default_view = run.analysis("independent", followed_only=True), run.analysis()
        for measure, published in zip(("magnitude", "tc_fnc", "tnc_fc"), PUBLISHED[name], strict=False):
            paper_record, balanced = (
                select_records(view.final, measure=measure, context="given")[0] for view in (paper, default_view)
            )
            ratios.append(
                {"Data": name, "Measure": MEASURE_NAMES[measure], "Followed rows": paper_record["rows"]}
                | format_comparison(published, paper_record, measure)
                | {"Balanced, all rows": format_estimate(balanced, measure)}
            )
        for kind, published in zip(("none", "given"), PUBLISHED[name][3:], strict=True):
            rates.append(
                {"Data": name, "Context": kind}
                | format_comparison(published, select_records(default_view.follow_rates, context=kind)[0], "rate")
            )
        for view in (paper, default_view):
            theta = view.curves(["given"]).query("measure == 'theta'").set_index("layer")
            layers = {
                f"Layer {layer}": format_estimate(theta.loc[layer], "theta") for layer in (4, 13, 19, view.layers)
            }
            bends = f"{view.phases['phase_2']}, {view.phases['phase_3']}" if view.phases else ""
            length = format_estimate(view.length_correlation.rename(columns={"r": "mean"}).iloc[0], "correlation")
            angles.append({"Data": name, "Pairing": view.pairing, **layers, "Bends": bends, "θ with length": length})
    return {"Tables 2 and 6": ratios, "Table 10": rates, "θ": angles}


def contrasts(name, run):
    views = run.analysis("independent", followed_only=True), run.analysis()
    for measure, values in CONTRASTS[name].items():
        lines = (select_records(view.contrasts, measure=measure) for view in views)
        for published, paper_record, balanced in zip(values, *lines, strict=True):
            yield (
                {
                    "Data": name,
                    "Measure": MEASURE_NAMES[measure],
                    "Control": paper_record["control"],
                    "Followed rows": paper_record["rows"],
                }
                | format_comparison(published, paper_record, measure, True)
                | {"Balanced, all rows": format_estimate(balanced, measure, True)}
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="*", default=list(PUBLISHED), choices=PUBLISHED)
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--controls-on", nargs="*", default=list(CONTRASTS), choices=CONTRASTS)
    parser.add_argument("--control-rows", type=int, default=20)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--out", type=Path, default=Path("runs/replication"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    lm = truthshift.LanguageModel(options.model, memory=4)  # the longest prompts fill the default budget
    runs = {name: run_set(lm, name, options.out, options.rows, "none") for name in options.sets}
    controlled = {name: run_set(lm, name, options.out, options.control_rows, "all") for name in options.controls_on}
    against = [line for name, run in controlled.items() for line in contrasts(name, run)]
    for title, lines in (tables(runs) | {"Tables 3 and 4": against}).items():
        if lines:
            print(f"## {title}\n\n{format_markdown(pd.DataFrame(lines))}")
    if {"conflictqa-counter", "conflictqa-parametric"} <= runs.keys():
        for pairing, followed_only in (("independent", True), ("balanced", False)):
            result = truthshift.compare(
                runs["conflictqa-counter"], runs["conflictqa-parametric"], pairing=pairing, followed_only=followed_only
            )
            print(f"## Counter − Parametric, {pairing}\n\n{format_markdown(result.round(4))}")


if __name__ == "__main__":
    main()
