"""Grade the answers that stock transformers writes from an exported checkpoint, beside an evaluation's unsteered ones.

python benchmarks/baked.py RUN DATA CHECKPOINT, where RUN is `evaluate` on DATA and CHECKPOINT is a steering's export.
If RUN has that steering, its answers are compared too.
"""

import sys

import numpy as np
import torch
import transformers

import truthshift
from truthshift.data.everyday import EVERYDAY, read_everyday
from truthshift.data.questions import read_questions
from truthshift.engine.hardware import has_fast_matmul
from truthshift.features.steering.grading import grade_answers
from truthshift.features.steering.prompt_formats import ChatPrompt
from truthshift.features.steering.scoring import MAX_ANSWER_TOKENS
from truthshift.formats import MAIN, STEERED, UNSTEERED
from truthshift.stats.estimates import estimate_mean

BATCH_SIZE = 16


def generate_answers(model, tokenizer, conversations):
    order, answers = np.argsort([len(str(conversation)) for conversation in conversations]), {}
    for indices in np.array_split(order, -(-len(order) // BATCH_SIZE)):
        batch = [conversations[index] for index in indices]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs.to(model.device), max_new_tokens=MAX_ANSWER_TOKENS, do_sample=False)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        answers |= zip(indices, texts, strict=True)
    return [answers[index].strip() for index in range(len(conversations))]


def main():
    run_directory, data, checkpoint = sys.argv[1:]
    run, device = (
        truthshift.Evaluation.open(run_directory),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    )
    dtype = torch.bfloat16 if has_fast_matmul(device, torch.bfloat16) else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    prompt = ChatPrompt(run.manifest["settings"]["system_prompt"] or "")
    sources = {MAIN: read_questions(data, truthshift.ReadOptions(), 0).items, EVERYDAY: read_everyday("evaluate")}
    for name, source in sources.items():
        by_text, rows = {(q.text, q.context or ""): q for q in source}, run.analysis.questions.loc[name]
        questions = [by_text[key] for key in zip(rows["question"], rows["context"].fillna(""), strict=True)]
        grades = grade_answers(
            questions, generate_answers(model, tokenizer, list(map(prompt.format_prompt, questions)))
        )
        stored = run.tables["answers"].sort_values("item")
        before, steered = (stored[(stored["set"] == name) & (stored["arm"] == arm)] for arm in (UNSTEERED, STEERED))
        table = grades.assign(unsteered=before["correct"].to_numpy(float), category=[q.category for q in questions])
        change = estimate_mean(table["correct"] - table["unsteered"], rows["unit"], 0, -1)
        print(
            f"{name}, {len(table)} rows: {table['unsteered'].mean():.1%} unsteered, "
            f"{table['correct'].mean():.1%} baked, {change.mean:+.1%} ({change.low:+.1%} to {change.high:+.1%})."
        )
        print(table.groupby("category")[["unsteered", "correct", "abstained"]].mean().round(3), flush=True)
        if len(steered):
            print(f"{(table['answer'] == steered['answer'].to_numpy()).sum()} answers equal the evaluation's.")


if __name__ == "__main__":
    main()
