"""The generators against stock `generate`, and against each other."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from rmkit.data.tree import Tree
from rmkit.engine.selection import choose_engine
from rmkit.hardware import Hardware
from rmkit.policy.decoder.drafts import DraftRecord
from rmkit.policy.decoder.generator import BuiltinGenerator
from rmkit.policy.generators import generator_for
from rmkit.policy.sampling import Sampling, StopStrings
from tests.engine.plain import (
    CASES,
    CPU,
    FUSED,
    build,
    prompts_and_keys,
    texts,
    with_lora,
)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [case for case in CASES if case[0] not in FUSED or case[1] == "fused"])
def test_greedy_decoding_matches_stock_generate(kind, name, hardware):
    model, (prompts, keys) = with_lora(build(kind).to(hardware.device)), prompts_and_keys(samples=1)
    stops = tuple(range(1, 25))
    want = [
        [
            model.generate(input_ids=ids[None], max_new_tokens=20, do_sample=False, eos_token_id=list(stops))[
                0, len(ids) :
            ].tolist()
        ]
        for ids in (torch.tensor(prompt, device=hardware.device).long() for prompt in prompts)
    ]
    model.generation_config.repetition_penalty = 5.0  # the checkpoint's sampling settings must not apply
    groups = generator_for(choose_engine(model, hardware, name)).generate(
        prompts, keys, Sampling(20, stops, temperature=0.0)
    )
    assert texts(groups) == want
    assert [group[0].finished for group in groups] == [ids[0][-1] in stops for ids in want]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_samples_depend_on_their_keys_alone_and_follow_the_weights(hardware, lora):
    model = build("mistral").to(hardware.device)
    model, (prompts, keys) = with_lora(model) if lora else model, prompts_and_keys(7, 6)
    sampling = Sampling(150, (1, 2, 3), 0.9, top_k=300, top_p=0.99)
    engine = choose_engine(model, hardware, "fused")
    generator = generator_for(engine)
    stock = generator_for(choose_engine(model, hardware, "stock"))
    assert (generator.name, stock.name) == ("builtin", "stock")
    before = texts(generator.generate(prompts, keys, sampling))
    for parameter in engine.trainable.values():
        parameter.data *= 1.2
    groups = generator.generate(prompts, keys, sampling)
    assert texts(groups) == texts(stock.generate(prompts, keys, sampling)) != before
    assert len({tuple(ids) for ids in texts(groups)[0]}) == 6

    cramped = BuiltinGenerator(engine, generator.decoder.cache_bytes // 3)  # prompts wait for room
    assert texts(cramped.generate(prompts[::-1], keys[::-1], sampling))[::-1] == texts(groups)
    assert cramped.decoder.cache_bytes <= generator.decoder.cache_bytes // 3

    with engine.forward("reward"):
        trained = engine.logps([Tree.of(prompts[0], [sample.ids for sample in groups[0]])]).cpu().numpy()
    for sample, logps in zip(groups[0], trained, strict=True):
        np.testing.assert_allclose(sample.logps, logps[: len(sample.ids)], atol=1e-4)


HYBRID = {"linear_num_key_heads": 1, "linear_value_head_dim": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "changes"),
    [
        ("llama", "fused", {}),
        ("gemma3_text", "fused", {"sliding_window": 32}),
        ("gemma3_text", "packed", {"sliding_window": 17}),
        ("qwen3_5_text", "fused", HYBRID),
    ],
)
def test_evicted_rows_go_on_from_where_they_were(hardware, monkeypatch, kind, name, changes):
    """Prompts and answers lie on both sides of the window and of the convolution's length."""
    model = with_lora(build(kind, **changes).to(hardware.device))
    prompts, keys = prompts_and_keys(5, 3)
    sampling = Sampling(110, (1, 2), 0.9)
    engine = choose_engine(model, hardware, name)
    roomy = BuiltinGenerator(engine)
    groups = roomy.generate(prompts, keys, sampling)
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            ids = torch.tensor([*prompt, *sample.ids], device=hardware.device)
            logps = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
            np.testing.assert_allclose(sample.logps, logps.detach().cpu(), atol=3e-4)

    monkeypatch.setattr("rmkit.policy.decoder.schedule.HEADROOM", 4)
    cramped = BuiltinGenerator(engine, roomy.decoder.cache_bytes // 4)
    prefill = cramped.decoder.prefill
    resumed = []

    def watched(prefixes, sampling):
        resumed.extend(len(prefix.drawn) for prefix in prefixes if len(prefix.drawn))
        return prefill(prefixes, sampling)

    monkeypatch.setattr(cramped.decoder, "prefill", watched)
    finished = []
    assert texts(cramped.generate(prompts, keys, sampling, finished.append)) == texts(groups)
    assert resumed
    assert sum(finished) == len(prompts)
    if not hardware.is_gpu:  # there, no row is computed beyond its end
        assert cramped.decoder.row_steps + len(resumed) == roomy.decoder.row_steps


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("llama", "fused"), ("gemma3_text", "fused"), ("gpt2", "packed")])
def test_drafts_save_steps_and_change_no_sample(hardware, monkeypatch, kind, name):
    monkeypatch.setattr("rmkit.policy.decoder.drafts.SHORTEST", 3)
    monkeypatch.setattr("rmkit.policy.decoder.drafts.WORTHWHILE", 1)
    engine = choose_engine(build(kind).to(hardware.device), hardware, name)
    arguments = (*prompts_and_keys(3, 3), Sampling(90, (1, 2), 0.3, top_k=3))  # cool enough to repeat itself
    plain, drafting = BuiltinGenerator(engine), BuiltinGenerator(engine)
    plain.decoder.drafting_rows, drafting.decoder.drafting_rows = 0, 16
    want, got = plain.generate(*arguments), drafting.generate(*arguments)
    assert texts(got) == texts(want)
    logps = [np.concatenate([sample.logps for group in groups for sample in group]) for groups in (got, want)]
    np.testing.assert_allclose(*logps, atol=1e-4)
    assert drafting.decoder.row_steps < plain.decoder.row_steps
    assert drafting.decoder.graphed == hardware.is_gpu

    # Two tokens from the middle of a sample, as a stop string, which may end inside a run of accepted drafts.
    prompts, keys, sampling = arguments
    spelling = defaultdict(bytes, {token: b"[%d]" % token for group in texts(want) for ids in group for token in ids})
    stops = tuple("[{}][{}]".format(*ids[20:22]) for group in texts(want) for ids in group if len(ids) > 22)
    sampling = replace(sampling, stop_strings=StopStrings(stops, spelling))
    steps = drafting.decoder.row_steps
    stopped = drafting.generate(prompts, keys, sampling)
    cut = [texts([list(map(sampling.cut, group)) for group in groups]) for groups in (stopped, want)]
    assert cut[0] == cut[1] != texts(want)
    assert drafting.decoder.row_steps - steps < steps


def test_drafts_that_fail_are_tried_ever_more_rarely():
    record = DraftRecord()
    assert not record.wants_drafts(10)
    tried = []
    for stride in range(40):
        if record.wants_drafts(1000):
            tried.append(stride)
            record.add(tokens=200 if stride < 30 else 300, row_steps=200)
    assert tried == [0, 2, 6, 14, *range(30, 40)]


def test_windowed_layers_keep_only_their_window():
    generator = BuiltinGenerator(choose_engine(build("gemma3_text"), CPU))
    generator.generate(*prompts_and_keys(1, 2), Sampling(80, ()))
    assert {window: pool.size for window, pool in generator.decoder.pools.items()} == {5: 1 + 2, 0: 1 + 2 * 5 + 1}


@pytest.mark.slow
def test_a_large_cache_is_given_back_and_a_failure_takes_less(hardware, monkeypatch):
    engine = choose_engine(with_lora(build().to(hardware.device)), hardware, "fused")
    arguments = (*prompts_and_keys(7, 4), Sampling(100, (), 0.9))
    generator = BuiltinGenerator(engine)
    want = texts(generator.generate(*arguments))
    needed = generator.decoder.cache_bytes
    assert needed

    engine.release_decoding()
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 3 * needed)
    monkeypatch.setattr("rmkit.policy.decoder.generator.prefill_bytes", lambda *_: 0)
    generator = BuiltinGenerator(engine)
    failures = [torch.OutOfMemoryError()]
    advance = generator.decoder.advance

    def failing_once(live, *others):
        if failures and live.written.max() > 50:
            raise failures.pop()
        return advance(live, *others)

    monkeypatch.setattr(generator.decoder, "advance", failing_once)
    for _ in range(2):
        assert texts(generator.generate(*arguments)) == want
        assert generator.decoder.cache_bytes == 0
    assert not failures


def test_finished_rows_stop_costing():
    generator = generator_for(choose_engine(build(), CPU))
    prompts, keys = prompts_and_keys()
    groups = generator.generate(prompts, keys, Sampling(60, tuple(range(30))))
    assert generator.decoder.row_steps == sum(len(sample.ids) - 1 for group in groups for sample in group) < 10 * 59


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "name"), [case for case in CASES if case[1] != "stock"])
def test_every_packed_and_fused_model_decodes_in_cuda_graphs(kind, name):
    model = build(kind).to("cuda", torch.bfloat16)
    generator = generator_for(choose_engine(model, Hardware.choose("cuda", "bf16"), name))
    generator.generate(*prompts_and_keys(), Sampling(10, (), 0.7))
    assert generator.decoder.graphed
