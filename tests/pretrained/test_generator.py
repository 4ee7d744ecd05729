import collections

import numpy as np
import pytest

from nn import pretrained
from nn.pretrained import decoding
from tests.pretrained.tiny import GENERATORS, LONG, TEXTS, Reference, generating

SEARCHES = [
    {},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
    {"beams": 3},
    {"beams": 2, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 1},
    {"beams": 3, "length_penalty": 0.5, "early_stopping": "never", "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("family", GENERATORS)
def test_greedy_and_beam_search_give_the_tokens_of_transformers(model_of, family):
    folder = model_of(family, generating(family))
    ours, theirs = pretrained.Generator(folder), Reference(folder, generating(family))
    texts = [TEXTS[0], "Где моя 我", "a"] + ["", LONG] * (family != "gpt2")
    lengths = set()
    for search in SEARCHES:
        # A random model seldom writes its own end, so that of some texts is made a token that it does write.
        end = ours.generate_ids(texts[:1], 10, **search)[0][4:][:1] or [1]
        rules = {name.replace("beams", "num_beams"): value for name, value in search.items()}
        wanted = [theirs.generate(text, max_new_tokens=10, eos_token_id=end, **rules) for text in texts]
        assert ours.generate_ids(texts, 10, eos_token_id=end, **search) == wanted, search
        lengths |= set(map(len, wanted))
    assert len(lengths) > 1
    written = theirs.generate(texts[0], max_new_tokens=6)
    assert ours.generate(texts[:1], 6) == [theirs.tokenizer.decode(written, skip_special_tokens=True)]


def test_the_models_own_rules_are_the_defaults(model_of, changed):
    rules = {"max_length": 9, "min_length": 5, "forced_bos_token_id": 7, "no_repeat_ngram_size": 1}
    folder = changed(model_of("bart", "ForSeq2SeqLM"), "generation_config.json", **rules)
    assert pretrained.Generator(folder).generate_ids(["a"]) == [
        Reference(folder, "ForSeq2SeqLM").generate("a")
    ]
    with pytest.raises(ValueError, match="bad_words_ids"):
        pretrained.Generator(changed(folder, "generation_config.json", bad_words_ids=[[5]]))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (4, 1.0), (0, 0.7), (6, 0.9)])
def test_draws_follow_the_distribution_of_transformers(torch, rng, top_k, top_p):
    import transformers

    logits = rng.standard_normal((1, 12), np.float32)
    scores = transformers.TopKLogitsWarper(top_k or 12)(None, torch.tensor(logits) / 0.7)
    wanted = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    search = decoding.Single([0], 4000, decoding.Rules(temperature=0.7, top_k=top_k, top_p=top_p), rng)
    while search.advance(logits.copy()):
        pass
    counts = collections.Counter(search.result())
    assert all(wanted[token] for token in counts)
    np.testing.assert_allclose([counts[k] / 4000 for k in range(12)], wanted, atol=0.03)


def test_a_seed_fixes_the_draws_and_limits_are_kept(model_of):
    model = pretrained.Generator(model_of("gpt2", "ForCausalLM"))
    first, second = model.generate_ids(["a", "a"], 8, top_p=0.9, seed=1)
    assert first != second and model.generate_ids(["a"], 8, top_p=0.9, seed=1) == [first]
    assert model.generate(["a"], 0) == [""] and model.generate([]) == [] and len(model.generate([""], 2)) == 1
    with pytest.raises(ValueError, match="do not fit in the model's 40 positions"):
        model.generate(["a", LONG], 2)
    for wrong in [{"beams": 0}, {"top_p": 0}, {"beams": 2, "top_k": 3}, {"max_new_tokens": -1}]:
        with pytest.raises(ValueError, match="beam|top_p|max_new_tokens"):
            model.generate(["a"], **wrong)
    with pytest.raises(TypeError, match="takes no 'num_beams'"):
        model.generate(["a"], num_beams=2)
