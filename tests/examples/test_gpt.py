import itertools

import gpt
import numpy as np

import ag
import nn
from tests.nn.checkpoint.hub import download


def test_it_learns_a_text_and_continues_it_beyond_its_context(example_here, figure, tmp_path):
    line = "abcdefghijklmnöpqrstuvwxyz. "
    (tmp_path / "text").write_text(line * 200, "utf-8")
    printed = example_here("gpt", "--text", "text", "--steps", 30, "--prompt", "abc", "--greedy")
    assert figure(printed, "bits per character") < 1 < figure(printed, "by frequency alone")
    assert line * 6 in printed


def test_the_cache_changes_no_token(rng):
    nn.manual_seed(0)
    model, text = gpt.GPT(50, 24, 16, 2, 2), list(rng.integers(50, size=4))
    for param in model.parameters():  # Larger weights make each token depend on the earlier ones.
        param.update(lambda x: 3 * x if x.ndim == 2 else x)
    text += itertools.islice(gpt.generate(model, text), 21)
    assert len(set(text[4:])) > 2
    for n in range(4, 25):
        g = ag.Graph()
        scores, _ = model.decode(g.constant(text[:n]), g.constant(model.new_cache()), g.constant(0))
        assert scores.value.argmax() == text[n]


def test_distilgpt2_gives_the_tokens_of_pytorch(torch, example_here):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    folder = download(gpt.MODEL, "config.json", "tokenizer.json", "model.safetensors")
    prompt = "Größe aside, the three things that I like most about the city of Paris are"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = GPT2LMHeadModel.from_pretrained(folder).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=30, do_sample=False
    )[0]
    assert len(np.unique(theirs[-30:].numpy())) > 8
    printed = example_here("gpt", "--pretrained", folder, "--prompt", prompt, "--greedy", "--length", 30)
    assert printed.startswith(tokenizer.decode(theirs) + "\n")
