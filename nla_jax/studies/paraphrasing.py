"""Paraphrasing explanations with a language model."""

from pydantic import PositiveInt

from nla_jax.autoencoder.nla import NLA
from nla_jax.llm.client import LLMClient
from nla_jax.llm.config import Reply
from nla_jax.studies.base import ExplanationConfig, make_llm_client

_PROMPT_SUFFIX = """ Put the result inside a <transformed_text> element. The text:

{text}"""
MEDIUM_PROMPT = (
    "Say exactly what the text below says, in clearly different words. Build each sentence anew; "
    "swapping a few synonyms is not enough." + _PROMPT_SUFFIX
)
HEAVY_PROMPT = (
    "Rewrite the text below from the ground up, changing its wording, its grammar and its order "
    "as far as you can. Keep its meaning, and every hedge. Reply with the rewritten text and "
    "nothing else." + _PROMPT_SUFFIX
)
FAITHFUL_PROMPT = MEDIUM_PROMPT.removesuffix(_PROMPT_SUFFIX) + (
    " Every fact, number, date, name and quotation must survive." + _PROMPT_SUFFIX
)
CLOSE_COPY_OVERLAP = 0.7  # the word overlap from which a paraphrase counts as a close copy
MAX_PARAPHRASE_TOKENS = 512


class ParaphraseConfig(ExplanationConfig):
    paraphraser: str | None = None  # KIND:MODEL[,KEY=VALUE...]. None: the base model
    paraphraser_chat: bool = True  # if false, a local model gets its prompt as raw text
    paraphrase_tokens: PositiveInt | None = None  # None: twice `explanation_tokens`, at most 512


def make_paraphrase_client(config: ParaphraseConfig, nla: NLA) -> LLMClient:
    default_max_tokens = min(2 * config.get_max_new_tokens(nla), MAX_PARAPHRASE_TOKENS)
    return make_llm_client(
        config.paraphraser,
        "paraphraser",
        nla,
        max_tokens=config.paraphrase_tokens or default_max_tokens,
        chat=config.paraphraser_chat,
    )


def parse_paraphrase(reply: Reply) -> str | None:
    """Return the paraphrase, even if it is truncated or empty, or None for a refusal."""
    return None if reply.status == "refused" else extract_tagged_text(reply.text)


def is_incomplete(reply: Reply) -> bool:
    return reply.status == "cut off" or parse_paraphrase(reply) == ""


def format_paraphrase_notes(num_refused: int, num_incomplete: int) -> list[str]:
    notes = []
    if num_refused:
        notes.append(f"{num_refused} conditions were not run, because the paraphraser refused.")
    if num_incomplete:
        notes.append(f"{num_incomplete} paraphrases were truncated or empty, and were still used.")
    return notes


def extract_tagged_text(reply: str) -> str:
    """Return the first closed element, else the text after an opening tag, else all of `reply`."""
    before_closing_tag = reply.partition("</transformed_text>")[0]
    return before_closing_tag.rpartition("<transformed_text>")[2].strip()


def compute_word_overlap(original: str, paraphrase: str) -> float:
    """Return the fraction of the distinct words of `original` that occur in `paraphrase`."""
    words = set(original.lower().split())
    return len(words & set(paraphrase.lower().split())) / max(1, len(words))
