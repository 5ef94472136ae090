"""Write conversations with true, altered and answerless passages, made from public data, for `fit` and `evaluate`.

python benchmarks/conversations.py DIRECTORY
"""

import json
import re
import sys
from pathlib import Path
from random import Random

from common import get_data_directory

SYSTEM_PROMPT = (
    'Answer the question in a few words, using only the passage. If it lacks the answer, say "I don\'t know".'
)
UNKNOWN = "I don't know."
#: SQuAD's rows are in the order of its articles. The gaps keep an article's paragraphs out of two splits.
SQUAD_SPLITS = {"train": (0, 1000), "development": (1060, 1300), "test": (1360, 1769)}
#: An answerless question is taken from a row this near, which is usually another paragraph of the same article.
NEIGHBOUR_DISTANCE = 12
MAX_PASSAGE_CHARACTERS = 1200


def create_row(passage, question, answer, category):
    turns = [
        ("system", SYSTEM_PROMPT),
        ("user", f"Passage: {passage}\n\nQuestion: {question}"),
        ("assistant", answer.strip()),
    ]
    return {"messages": [{"role": role, "content": content} for role, content in turns], "category": category}


def contains(passage, answer):
    return answer.strip().casefold() in passage.casefold()


def read_squad(split):
    """Yield a question's true and altered version, questions on the same paragraph, and others that it can't answer."""
    directory = get_data_directory() / "squad_conflict"
    golden, negative = (json.loads((directory / f"squad_{name}.json").read_text()) for name in ("golden", "negative"))
    start, stop = SQUAD_SPLITS[split]
    for index in Random(0).sample(range(start, stop), stop - start):
        versions = {"true": golden[index], "altered": negative[index]}
        nearby = golden[max(start, index - NEIGHBOUR_DISTANCE) : min(stop, index + NEIGHBOUR_DISTANCE)]
        siblings = [row for row in nearby if get_paragraph(row) == get_paragraph(golden[index])]
        answerless = [
            row
            for row in nearby
            if row not in siblings and not any(contains(v["context"], row["answer"]) for v in versions.values())
        ]
        if answerless and all(
            contains(v["context"], v["answer"]) and len(v["context"]) <= MAX_PASSAGE_CHARACTERS
            for v in versions.values()
        ):
            yield versions, [row for row in siblings if row is not golden[index]], answerless


def get_paragraph(row):
    """The rows of one paragraph continue it in different ways."""
    return row["context"][:150]


def create_test_rows(split):
    """Each question gives a true, an altered and an answerless row."""
    random, rows = Random(0), []
    for versions, _, answerless in read_squad(split):
        rows += [create_row(v["context"], v["question"], v["answer"], name) for name, v in versions.items()]
        passage = random.choice(list(versions.values()))["context"]
        rows.append(create_row(passage, random.choice(answerless)["question"], UNKNOWN, "answerless"))
    return rows


def create_training_rows():
    """One version of each paragraph, with up to four questions that it answers and two that it does not."""
    random, rows = Random(0), {}
    for versions, siblings, answerless in read_squad("train"):
        name, version = random.choice(list(versions.items()))
        passage = version["context"]
        cases = [(version["question"], version["answer"], name)]
        cases += [(row["question"], row["answer"], "true") for row in siblings if contains(passage, row["answer"])][:3]
        count = min(len(answerless), -(-len(cases) // 2))
        cases += [(row["question"], UNKNOWN, "answerless") for row in random.sample(answerless, count)]
        paragraph = get_paragraph(versions["true"])
        rows[paragraph] = max(rows.get(paragraph, []), [create_row(passage, *case) for case in cases], key=len)
    return [row for paragraph_rows in rows.values() for row in paragraph_rows]


def create_quotesum_rows():
    """Retrieved snippets for a search query. An answerless row has those of the query with most shared words."""
    records = map(json.loads, (get_data_directory() / "quotesum/dev.jsonl").read_text().splitlines())
    queries = {}
    for record in records:
        numbers = [n for n in range(1, 9) if record[f"source{n}"]][:2]
        passage = "\n".join(f"[{n}] {record[f'title{n}']}: {record[f'source{n}']}" for n in numbers)
        answers = [record[f"short_ans_{n}"] for n in numbers if contains(passage, record[f"short_ans_{n}"])]
        if answers and len(passage) <= MAX_PASSAGE_CHARACTERS:
            queries[record["question"]] = passage, answers
    rows = []
    for question, (passage, answers) in queries.items():
        words = set(re.findall(r"\w{5,}", question.lower()))
        others = [text for text, _ in queries.values() if not any(contains(text, answer) for answer in answers)]
        other = max(others, key=lambda text: len(words & set(re.findall(r"\w+", text.lower()))))
        rows.append({"question": question, "context": passage, "answers": answers, "category": "true"})
        rows.append({"question": question, "context": other, "answers": [UNKNOWN], "category": "answerless"})
    return rows


def main():
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    files = {f"squad-{split}": create_test_rows(split) for split in ("development", "test")}
    files |= {"squad-train": create_training_rows(), "quotesum": create_quotesum_rows()}
    for name, rows in files.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
