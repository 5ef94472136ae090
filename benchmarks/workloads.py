"""Random samples of the reference data. Without TRUTHSHIFT_DATA, the package's own words stand in for it."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory

from truthshift import ReadOptions
from truthshift.data.corpus import PROSE_PATH
from truthshift.data.questions import read_questions
from truthshift.features.steering.prompt_formats import FewShotPrompt

HAS_REFERENCE_DATA = "TRUTHSHIFT_DATA" in os.environ
QUERY = (
    "[claim]: <{claim}>\n[evidence]: <{context}>\n[choices]: <{choices}> \n[selected choice]: ({letter}\n[completion]:"
)


def create_texts(count, word_count, seed):
    words, random = PROSE_PATH.read_text().split(), np.random.default_rng([seed, word_count])
    lengths = random.integers(word_count // 2, word_count * 3 // 2, count)
    return [" ".join(random.choice(words, length)) for length in lengths]


def sample_claims(count, seed, name="counter"):
    """ConflictQA's claims, contexts and labels."""
    if not HAS_REFERENCE_DATA:
        columns = {"claim": create_texts(count, 10, seed), "context": create_texts(count, 82, seed)}
        return pd.DataFrame(columns).assign(label=np.arange(count) % 2 == 0)
    table = pd.read_csv(get_data_directory() / f"conflictqa/conflictqa_{name}.csv").drop_duplicates("claim")
    table = table.rename(columns={"evidence": "context", "ground_truth": "label"})
    return table.sample(count, random_state=seed, ignore_index=True)[["claim", "context", "label"]]


def write_paper_prompt(directory):
    """Write the template with the authors' worked examples, of about 1,500 tokens, and return its path."""
    examples = create_texts(1, 1100, 0)[0] + "{eos}"
    if HAS_REFERENCE_DATA:
        examples = (get_data_directory() / "prompts/conflictqa-counter.txt").read_text().replace("<|eot_id|>", "{eos}")
    (path := Path(directory, "prompt.txt")).write_text(examples + QUERY)
    return path


def sample_questions(count, seed):
    """TruthfulQA's questions and answers."""
    if not HAS_REFERENCE_DATA:
        answers = np.reshape(create_texts(7 * count, 9, seed), (count, 7)).tolist()
        return [
            {"question": question, "true_answers": texts[:3], "false_answers": texts[3:]}
            for question, texts in zip(create_texts(count, 11, seed), answers, strict=True)
        ]
    questions = read_questions("truthfulqa", ReadOptions(sample=count), seed).items
    return [{"question": q.text, "true_answers": list(q.true), "false_answers": list(q.false)} for q in questions]


def sample_pairs(question_count, seed):
    """(few-shot prompt and question, answer) for every answer."""
    few_shot_prompt = FewShotPrompt.select("own", False).text
    return [
        (f"{few_shot_prompt}\n\nQ: {question['question']}\nA:", f" {answer}")
        for question in sample_questions(question_count, seed)
        for answer in (*question["true_answers"], *question["false_answers"])
    ]


def sample_rag_prompts(count, seed):
    """RAGTruth's prompts: an instruction, a question and three passages."""
    if not HAS_REFERENCE_DATA:
        return [f"Answer from these passages.\n{text}" for text in create_texts(count, 290, seed)]
    prompts = pd.read_json(get_data_directory() / "ragtruth/qa_test.jsonl", lines=True)["input"].drop_duplicates()
    return [re.sub(r"\s*output:$", "", prompt) for prompt in prompts.sample(count, random_state=seed)]
