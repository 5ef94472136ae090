"""Does context turn the truth vector as far when the choices are Wahr and Falsch?"""

import pandas as pd

import truthshift

lm = truthshift.load("HuggingFaceTB/SmolLM2-135M-Instruct")

curves = {}
for language, answer_words in {"English": ("True", "False"), "German": ("Wahr", "Falsch")}.items():
    # {"language": "de"} would translate the instruction and the worked examples too.
    run = truthshift.geometry(lm, "example", prompt={"answer_words": answer_words}, controls="none")
    table = run.analysis().curves().query("measure == 'theta'")
    curves[language] = table.set_index("layer")[["mean", "low", "high"]]

theta = pd.concat(curves, axis=1)  # in degrees, with 95% intervals over claims
print(theta.round(1).to_string())
