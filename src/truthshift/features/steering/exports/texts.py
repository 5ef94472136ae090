"""The texts on which an approximate export is calibrated, and others on which it is measured.

A rank-1 update holds only on text that resembles its calibration, so there are several kinds and lengths.
"""

import json
from typing import Literal

import numpy as np

from truthshift.data.corpus import PROSE_PATH
from truthshift.data.everyday import read_everyday
from truthshift.engine.decoding import Decoding
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, Request
from truthshift.features.steering.divergence import PARAGRAPH_TOKENS, KLCorpus
from truthshift.runs.steering import Steering

Use = Literal["fit", "evaluate"]

PROSE = "prose"
_MIXED_PATH = PROSE_PATH.with_name("mixed.jsonl")
#: For each use: paragraphs, paragraphs in the long document, and conversations.
_COUNTS = {"fit": (12, 16, 24), "evaluate": (4, 8, 8)}
_START_TOKENS, _REPLY_TOKENS = 8, 32


def read_prose(lm: LanguageModel, use: Use) -> list[Request]:
    return [_create_request(r.ids[:-1]) for r in KLCorpus.read(lm, None, use).requests[: _COUNTS[use][0]]]


def create_texts(steering: Steering, lm: LanguageModel, use: Use) -> dict[str, list[Request]]:
    """Return the requests of each kind of text. The two uses share no text."""
    _, document_length, conversation_count = _COUNTS[use]
    paragraphs = [request.ids for request in KLCorpus.read(lm, None, use).requests[-document_length:]]
    document_text = "\n\n".join(lm.encoder.decode(ids.tolist()) for ids in paragraphs)
    (document,) = lm.encoder.encode_texts([[document_text[: lm.encoder.max_characters]]])
    texts = {
        PROSE: read_prose(lm, use),
        "the first tokens of a text": [_create_request(ids[:_START_TOKENS]) for ids in paragraphs],
        "the end of a long text": [_create_request(document[: lm.window], PARAGRAPH_TOKENS)],
    }
    if lm.encoder.has_chat_template:
        texts["chat replies"] = _generate_conversations(steering, lm, use, conversation_count)
    for row in map(json.loads, _MIXED_PATH.read_bytes().splitlines()):
        if row["use"] == use:
            (ids,) = lm.encoder.encode_texts([[row["text"]]])
            texts.setdefault(row["kind"], []).append(_create_request(ids[: lm.window]))
    return texts


def _generate_conversations(steering: Steering, lm: LanguageModel, use: Use, count: int) -> list[Request]:
    """The steered model replies to everyday prompts, every second of which has the fit's system prompt."""
    system_prompt = steering.info.get("system_prompt")
    system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    conversations = [
        [*(system_messages if index % 2 else []), {"role": "user", "content": question.text}]
        for index, question in enumerate(read_everyday("train" if use == "fit" else use)[:count])
    ]
    max_length = lm.window and max(1, lm.window - _REPLY_TOKENS)
    prompts = [Request(ids[:max_length]) for ids in lm.encoder.encode_prompts(conversations)]
    session = lm.create_session(intervention=steering.create_intervention())
    replies = session.generate(prompts, Decoding(max_new_tokens=_REPLY_TOKENS)).tokens
    return [
        Request(np.concatenate([prompt.ids, np.array(reply, np.int64)]), len(reply) + 1)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def _create_request(ids: IntArray, max_read_count: int | None = None) -> Request:
    return Request(ids, len(ids[:max_read_count]))
