"""The prompts that a run needs, and their shards. Creating a plan loads no weights."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, repeat

from truthshift.data.cells import format_cell
from truthshift.data.claims import Claims
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, Option, OptionError
from truthshift.formats import Item, compute_hash
from truthshift.options import DEFAULT_CONTROL, SEED, PromptSource, parse_names
from truthshift.prompting.controls import CONTROLS, ControlError, ControlSource
from truthshift.prompting.prompt_options import PromptOptions
from truthshift.prompting.template import VARIANTS, Template
from truthshift.stats.splits import split_into_shards

_SHARD_ITEMS = 32
# The tables use these names in the column `context`.
_RESERVED_KINDS = ("none", "given", "both", *CONTROLS)
_WHITE_SPACE_NOTE = (
    "The prompt template ends in white space, which changes the last token, where activations are read. "
    "Remove it unless it is intended."
)


@dataclass(frozen=True)
class Plan:
    claims: Claims
    template: Template
    seed: int
    #: Row -> kind of context (`none`, `given`, the extra contexts, then the controls) -> item.
    items: dict[int, dict[str, Item]]

    @classmethod
    def create(
        cls,
        lm: LanguageModel | None,
        claims: Claims,
        *,
        prompt: PromptSource | None = None,
        controls: str | Sequence[str] | None = None,
        read_paragraphs: Callable[[], list[str]] = list,
        seed: int = SEED,
        skip_bad_rows: bool = False,
    ) -> "Plan":
        """With `controls` None, the default control is used if the data can give it. Without `lm`, any length fits."""
        kinds = parse_names("controls", DEFAULT_CONTROL if controls is None else controls, CONTROLS)
        if reserved_names := [name for name in claims.extra_contexts if name in _RESERVED_KINDS]:
            raise OptionError("extra_contexts", reserved_names[0], "is a built-in context's name. Rename the column.")
        fields = claims.template_fields
        template = Template.create(PromptOptions.parse(prompt), list(fields.columns), claims.prompt_columns)
        if lm is not None and template.options.chat and not lm.encoder.has_chat_template:
            raise OptionError("chat", True, f"needs a chat template, and {lm.name} has none.")
        if template.text[-1].isspace() and not template.options.chat:
            claims = replace(claims, notes=[*claims.notes, _WHITE_SPACE_NOTE])
        bare_items = {
            row: Item(claim, tuple((name, format_cell(fields.at[row, c])) for name, c in template.columns.items()))
            for row, claim in zip(claims.selected_rows, claims.rows["claim"], strict=True)
        }

        def find_errors(rows: Iterable[int], contexts: Iterable[str | None]) -> list[str | None]:
            items = [replace(bare_items[row], context=text) for row, text in zip(rows, contexts, strict=True)]
            if lm is None:
                return [None] * len(items)
            prompts = [template.create_segments(item, *VARIANTS[0], lm.encoder) for item in items]
            return lm.find_length_errors(prompts, repeat(template.count_follow_tokens(lm.encoder)))

        claims = _exclude_worked_examples(claims, template, bare_items)
        has_context = claims.rows["context"].notna().all()
        given = claims.rows["context"] if has_context else [None] * len(claims.selected_rows)
        claims = claims.drop_invalid_rows(find_errors(claims.selected_rows, given), skip_bad_rows)
        for name in claims.extra_contexts:
            errors = find_errors(claims.selected_rows, claims.get_extra_context(name))
            claims = claims.drop_invalid_rows([error and f"with {name!r} {error}" for error in errors], skip_bad_rows)
        contexts = {"given": claims.rows["context"].tolist()} if has_context else {}
        contexts |= {name: claims.get_extra_context(name) for name in claims.extra_contexts}
        source = ControlSource(claims, seed, read_paragraphs, lambda row, text: not find_errors([row], [text])[0])
        for kind in kinds:
            try:
                contexts[kind] = CONTROLS[kind](source)
            except ControlError as error:
                if controls is not None:
                    raise
                claims = replace(claims, notes=[*claims.notes, f"{error} The run has no control."])
                continue
            for row, message in zip(
                claims.selected_rows, find_errors(claims.selected_rows, contexts[kind]), strict=True
            ):
                if message:
                    raise InputError(
                        f"Can't use {claims.describe_row(row)} with the control '{kind}': {message}. The row's own "
                        f"context fits, so omit that control from {Option('controls')}."
                    )
        items = {
            row: {"none": bare_items[row]}
            | {k: replace(bare_items[row], context=t[index]) for k, t in contexts.items()}
            for index, row in enumerate(claims.selected_rows)
        }
        return cls(claims, template, seed, items)

    @property
    def kinds(self) -> list[str]:
        return list(next(iter(self.items.values())))

    @property
    def controls(self) -> list[str]:
        return [kind for kind in self.kinds if kind in CONTROLS]

    @cached_property
    def shards(self) -> list[list[int]]:
        """The rows of each shard. A claim's rows are adjacent."""
        first_rows = self.get_items(list(self.items), ["none"])
        rows = sorted(self.items, key=lambda row: first_rows[self.items[row]["none"]])
        return split_into_shards(rows, _SHARD_ITEMS, lambda r: self.items[r]["none"], lambda r: self.items[r].values())

    def get_items(self, rows: Sequence[int], kinds: Sequence[str] | None = None) -> dict[Item, int]:
        """Return the distinct items of `rows`, each with the first row that needs it."""
        items: dict[Item, int] = {}
        for row, kind in product(rows, self.kinds if kinds is None else kinds):
            items.setdefault(self.items[row][kind], row)
        return items

    def compute_data_hash(self) -> str:
        contexts = (json.dumps([item.context for item in items.values()]) for items in self.items.values())
        return compute_hash(self.claims.serialize_rows(), *contexts)


def _exclude_worked_examples(claims: Claims, template: Template, bare_items: Mapping[int, Item]) -> Claims:
    """The prompt shows the model how these claims continue, so their measures are not comparable."""
    rows = [row for row, item in bare_items.items() if not template.has_worked_example(item)]
    listing = ", ".join(map(str, sorted(bare_items.keys() - set(rows))))
    if not rows:
        raise InputError(
            f"Every claim of {claims.name} is a worked example of the prompt. Use another {Option('prompt')}."
        )
    note = f"These rows are excluded, because the prompt has their claim as a worked example: {listing}."
    return replace(claims, selected_rows=rows, notes=[*claims.notes, note]) if listing else claims
