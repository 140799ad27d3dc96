import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp import InputError
from cascade_hqp.synthesis import prompts
from cascade_hqp.synthesis.prompts import (
    PromptGenerator,
    format_basic_prompt,
    mentions_all_phrases,
    sample_classes,
)


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=30), st.integers(0, 2**53))
def test_samples_one_to_four_distinct_classes(weights, seed):
    sampled = sample_classes(weights, seed)

    assert 1 <= len(sampled) == len(set(sampled)) <= 4
    assert set(sampled) <= set(range(len(weights)))


def test_counts_are_uniform_and_the_first_class_follows_the_weights():
    draws = [sample_classes([6, 2, 1, 1], seed) for seed in range(4000)]

    sizes, first_classes = Counter(map(len, draws)), Counter(draw[0] for draw in draws)
    assert [sizes[size] / 4000 for size in (1, 2, 3, 4)] == pytest.approx([0.25] * 4, abs=0.025)
    assert [first_classes[label] / 4000 for label in range(4)] == pytest.approx(
        [0.6, 0.2, 0.1, 0.1], abs=0.025
    )


def test_basic_prompt_matches_paper_template():
    assert format_basic_prompt(["cat"]) == "A realistic photo which contains cat."
    assert format_basic_prompt(["person", "dog"]) == "A realistic photo which contains person and dog."
    assert format_basic_prompt(["bus", "cat", "dog"]) == "A realistic photo which contains bus, cat, and dog."


@pytest.mark.parametrize(
    ("prompt", "phrases", "expected"),
    [
        ("Two Dogs chase three buses.", ["dog", "bus"], True),
        ("A woman with knives and puppies", ["person", "knife", "puppy"], True),
        ("A hot-dog stand", ["hot dog"], True),
        ("A dog eats a hot dog.", ["dog", "hot dog"], True),
        ("A hot dog on a plate.", ["dog", "hot dog"], False),
        ("A scarf on a carpet by a cathedral", ["car"], False),
        ("A C++ book", ["c++ book"], True),
    ],
)
def test_phrase_matches_only_whole_words(prompt, phrases, expected):
    assert mentions_all_phrases(prompt, phrases) is expected


def test_prompt_without_class_is_retried_then_none(llama, monkeypatch):
    generator = PromptGenerator(llama, torch.device("cpu"))
    replies = iter(
        [
            ['Here is a prompt:\n\n"A cat asleep."\nEnjoy!', "A dog runs. Behind it a bird", "A lawn."],
            ["A dog and two birds.", ""],
            ["A sofa."],
        ]
    )
    monkeypatch.setattr(generator, "_generate_replies", lambda scenes, seeds: next(replies))

    assert generator([["cat"], ["dog", "bird"], ["cow"]], [0, 1, 2]) == [
        "A cat asleep.",
        "A dog and two birds.",
        None,
    ]


def test_prompt_depends_on_seed_but_not_batch(llama):
    generator = PromptGenerator(llama, torch.device("cpu"))
    scenes = [["cat"], ["dog", "bird"], ["cat"]]
    state = torch.get_rng_state()

    batched = generator(scenes, [1, 2, 3])

    assert torch.equal(torch.get_rng_state(), state)
    assert batched == [generator([scene], [seed])[0] for scene, seed in zip(scenes, [1, 2, 3], strict=True)]
    assert batched[0] != batched[2]


def test_gumbel_noise_samples_tokens_by_probability():
    logits = torch.tensor([0.6, 0.3, 0.1, 0.0]).log().expand(3000, 4)

    sampled = prompts._GumbelNoise(range(3000))(None, logits).argmax(dim=1)

    assert (sampled.bincount(minlength=4) / 3000).tolist() == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.025)


def copy_with_template(llama, template):
    directory = shutil.copytree(llama, "chat")
    Path(directory, "chat_template.jinja").write_text("{{ messages[-1].content }}" + template)
    return directory


def test_chat_template_disables_thinking(llama):
    model = copy_with_template(llama, "{% if enable_thinking is not false %}<think>{% endif %}")
    tokenizer = prompts.load_chat_tokenizer(model)
    assert prompts._apply_chat_template(tokenizer, [["cat"]], tokenize=False) == [
        format_basic_prompt(["cat"])
    ]


def test_rejects_template_that_always_reasons(llama):
    with pytest.raises(InputError, match="'chat' reasons before it answers"):
        prompts.load_chat_tokenizer(copy_with_template(llama, "<think>\n"))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>\nA cat is needed.\n</think>\n\nA cat asleep.", "A cat asleep."),
        ("A cat is needed.\n</think>\nA cat asleep.", "A cat asleep."),
        ("[THINK]A cat is needed.[/THINK]A dog.", None),
        ("Okay, the user wants a photo of a cat.", None),
        ("We need to describe a cat.", None),
    ],
)
def test_reasoning_is_not_used_as_prompt(llama, monkeypatch, reply, expected):
    generator = PromptGenerator(llama, torch.device("cpu"))
    monkeypatch.setattr(generator, "_generate_replies", lambda *_: [reply])
    assert generator([["cat"]], [0]) == [expected]


def test_unclosed_special_reasoning_tag_raises_error(llama, monkeypatch):
    tokenizer = prompts.load_chat_tokenizer(llama)
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    tokenizer.save_pretrained(shutil.copytree(llama, "chat"))
    generator = PromptGenerator("chat", torch.device("cpu"))
    reply = torch.tensor([tokenizer.convert_tokens_to_ids(["<think>", "cat"])])
    monkeypatch.setattr(generator._model, "generate", lambda input_ids, **_: torch.cat([input_ids, reply], 1))

    with pytest.raises(InputError, match="reasons before it answers"):
        generator([["cat"]], [0])
