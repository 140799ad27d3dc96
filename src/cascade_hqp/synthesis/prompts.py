"""From sampled classes to an image prompt (section 3.3.1 of the paper)."""

import itertools
import re
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from cascade_hqp.core.errors import InputError, translate_model_errors
from cascade_hqp.synthesis.memory import Offload, get_language_model_placement, get_weights_dtype

MAX_CLASSES_PER_IMAGE = 4

# Our choice: the paper does not publish its system prompt.
_INSTRUCTION = (
    "You write prompts for a text-to-image model. Rewrite each of my sentences as one vivid sentence that "
    "describes a realistic, everyday photo. Name every listed object with the very same words, give each a "
    "plausible number and appearance, and add the setting, the light and the viewpoint. Add no other "
    "prominent objects, people or animals. Answer with the sentence alone, in under 50 words."
)
_EXAMPLES = (
    (
        ("kettle", "wooden stool"),
        "A photo of a dented steel kettle resting on one of two wooden stools in a narrow farmhouse kitchen, "
        "seen from the doorway in soft morning light.",
    ),
    (("goat",), "A wide photo of three brown goats grazing far apart on a rocky hillside under a grey sky."),
    (
        ("wheelbarrow", "ladder", "hen"),
        "A low-angle photo of a rusty wheelbarrow beside a tall ladder in a muddy yard at dusk, with two "
        "white hens pecking in the foreground.",
    ),
)
_MAX_ATTEMPTS = 3
_MAX_NEW_TOKENS = 90
_TEMPERATURE = 0.8
_TOP_P = 0.95
_REASONING_START = re.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|<\|channel\|>")
_REASONING_END = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")
# Untagged reasoning repeats the class names, so `mentions_all_phrases` alone would accept it.
_UNTAGGED_REASONING = re.compile(
    r"(?i)^(?:okay|ok|alright|hmm+|sure)\b[,.!]|\b(?:the user|let me|let's|(?:I|we) (?:need|should|must|will))\b"
)
_IRREGULAR_PLURALS = {
    "person": "people|m[ae]n|wom[ae]n|child|children|boys?|girls?",
    "child": "children",
    "mouse": "mice",
    "goose": "geese",
    "man": "men",
    "woman": "women",
}


def sample_classes(weights: Sequence[float], seed: int) -> list[int]:
    """Sample one to four classes without replacement, in proportion to `weights`."""
    rng = Random(seed)
    count = rng.randint(1, min(MAX_CLASSES_PER_IMAGE, len(weights)))
    # Sorting by exponential variates is weighted sampling without replacement (Efraimidis and Spirakis).
    sort_keys = [rng.expovariate(weight) for weight in weights]
    return sorted(range(len(weights)), key=sort_keys.__getitem__)[:count]


def format_basic_prompt(phrases: Sequence[str]) -> str:
    """Return the paper's template."""
    phrase_list = (
        " and ".join(phrases) if len(phrases) < 3 else f"{', '.join(phrases[:-1])}, and {phrases[-1]}"
    )
    return f"A realistic photo which contains {phrase_list}."


def mentions_all_phrases(prompt: str, phrases: Sequence[str]) -> bool:
    """Return whether `prompt` contains each phrase or its plural. "hot dog" does not count as "dog"."""
    for phrase in sorted(phrases, key=len, reverse=True):
        prompt, match_count = re.subn(_build_phrase_pattern(phrase), "#", prompt, flags=re.IGNORECASE)
        if not match_count:
            return False
    return True


def load_chat_tokenizer(model: str) -> Any:
    """Return the tokenizer of `model`, set up for batches, and raise unless it is a chat model's."""
    with translate_model_errors(model):
        tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left", trust_remote_code=False)
    if not tokenizer.chat_template:
        raise InputError(f"'{model}' has no chat template. Choose a chat model, often named '...-Instruct'.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # The template of a model that always reasons leaves a reasoning block open.
    _remove_reasoning(_apply_chat_template(tokenizer, [["cat"]], tokenize=False)[0], model)
    return tokenizer


class PromptGenerator:
    """Enriches basic prompts with a chat model."""

    def __init__(self, model: str, device: torch.device, offload: Offload = "auto") -> None:
        self._name = model
        self._tokenizer = load_chat_tokenizer(model)
        # Reasoning tags are decoded even where they are special tokens.
        self._skipped_token_ids = {
            token_id
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special
            and not (_REASONING_START.match(token.content) or _REASONING_END.match(token.content))
        }
        with translate_model_errors(model):
            self._model: Any = AutoModelForCausalLM.from_pretrained(
                model,
                use_kernels=False,
                dtype=get_weights_dtype(device),
                trust_remote_code=False,
                **get_language_model_placement(device, offload),
            )

    def __call__(self, scenes: Sequence[Sequence[str]], seeds: Sequence[int]) -> list[str | None]:
        """Return a prompt for each scene's phrases, or `None` where every attempt omitted a class."""
        prompts: list[str | None] = [None] * len(scenes)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        for _ in range(_MAX_ATTEMPTS):
            pending = [index for index, prompt in enumerate(prompts) if prompt is None]
            if not pending:
                break
            # Reseed each attempt: a finished row consumes random numbers until its whole batch ends.
            attempt_seeds = [int(torch.randint(2**31, (), generator=generators[index])) for index in pending]
            replies = self._generate_replies([scenes[index] for index in pending], attempt_seeds)
            for index, reply in zip(pending, replies, strict=True):
                prompt = _extract_complete_sentences(_remove_reasoning(reply, self._name))
                if mentions_all_phrases(prompt, scenes[index]) and not _UNTAGGED_REASONING.search(prompt):
                    prompts[index] = prompt
        return prompts

    def _generate_replies(self, scenes: Sequence[Sequence[str]], seeds: Sequence[int]) -> list[str]:
        inputs = _apply_chat_template(
            self._tokenizer, scenes, padding=True, return_tensors="pt", return_dict=True
        ).to(self._model.device)
        tokens = self._model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            max_new_tokens=_MAX_NEW_TOKENS,
            do_sample=False,
            logits_processor=[
                TemperatureLogitsWarper(_TEMPERATURE),
                TopPLogitsWarper(_TOP_P),
                _GumbelNoise(seeds),
            ],
            pad_token_id=self._tokenizer.pad_token_id,
        )
        replies = tokens[:, inputs["input_ids"].shape[1] :].tolist()
        return [
            self._tokenizer.decode(
                [token_id for token_id in reply if token_id not in self._skipped_token_ids]
            )
            for reply in replies
        ]


class _GumbelNoise(LogitsProcessor):
    """Turns greedy decoding into sampling with one seed a row, so that no prompt depends on its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        samples = [
            torch.empty(scores.shape[1]).exponential_(generator=generator) for generator in self._generators
        ]
        return scores - torch.stack(samples).log().to(scores.device)


def _apply_chat_template(tokenizer: Any, scenes: Sequence[Sequence[str]], **options: Any) -> Any:
    conversations = [_build_conversation(phrases) for phrases in scenes]
    # Qwen3 and SmolLM3 reason unless `enable_thinking` is false. Other templates ignore it.
    return tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, enable_thinking=False, **options
    )


def _remove_reasoning(text: str, model: str) -> str:
    """Return what follows the last reasoning block of `text`, and raise `InputError` if one is left open."""
    answer = _REASONING_END.split(text)[-1]
    if _REASONING_START.search(answer):
        raise InputError(
            f"'{model}' reasons before it answers, even with enable_thinking=False, so it writes no prompt in "
            f"{_MAX_NEW_TOKENS} tokens. Choose a --language-model that does not, often named '...-Instruct'."
        )
    return answer


def _build_conversation(phrases: Sequence[str]) -> list[dict[str, str]]:
    texts = [text for example, answer in _EXAMPLES for text in (format_basic_prompt(example), answer)]
    # Not in a system turn, which some chat templates refuse (Gemma 2) and others drop.
    texts[0] = f"{_INSTRUCTION}\n\n{texts[0]}"
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": next(roles), "content": text} for text in [*texts, format_basic_prompt(phrases)]]


def _extract_complete_sentences(reply: str) -> str:
    """Drop an opening such as "Here is a prompt:", later paragraphs, and a sentence that was cut off."""
    lines = [line for line in map(str.strip, reply.splitlines()) if line and not line.endswith(":")]
    text = lines[0].strip('"') if lines else ""
    return text[: text.rfind(".") + 1] or text


def _build_phrase_pattern(phrase: str) -> str:
    *leading, last = re.split(r"[\s-]+", phrase.lower())
    stem = re.sub(r"(y|fe?)$", "", last)
    forms = [
        f"{re.escape(last)}(?:e?s)?",
        f"{re.escape(stem)}[iv]es",
        _IRREGULAR_PLURALS.get(last, re.escape(last)),
    ]
    words = [*map(re.escape, leading), f"(?:{'|'.join(forms)})"]
    return r"(?<!\w)" + r"[\s-]*".join(words) + r"(?!\w)"
