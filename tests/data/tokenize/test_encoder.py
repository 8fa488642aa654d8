"""The "Tokens" and "Length limits" properties, on real tokenizers of each family."""

import copy
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rmkit.data.example import Example, as_turns
from rmkit.data.reader import Source
from rmkit.data.tokenize.corpus import Corpus
from rmkit.data.tokenize.encoder import Encoder
from rmkit.data.tokenize.rendering import Rendering, choose_rendering
from rmkit.data.tree import Tree, cut
from rmkit.errors import InputError
from tests import templates, tiny

SMOL, T5, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "distilbert/distilbert-base-uncased"
FAMILIES = ["tiny", "tiny with BOS", *(pytest.param(name, marks=pytest.mark.hub) for name in (SMOL, T5, BERT))]
TEMPLATES = {
    "chatml": tiny.CHATML,
    "adds BOS and trims": "<pad>" + tiny.CHATML.replace("+ m.content +", "+ m.content | trim +"),
    "rewrites earlier turns": tiny.CHATML.replace(
        "m.content", "(m.content if loop.last else m.content.split('</think>')[-1])"
    ),
    "moves the system turn": tiny.CHATML.replace(
        "m.content", "('Be good. ' if loop.last and m.role == 'user' else '') + m.content"
    ),
}
pieces = st.sampled_from([" ", "\n", "  ", "the", " cat", "ing", "日本", "語", "🙂", "é", ".", "good", "goo", "d", "1"])
texts = st.lists(pieces, max_size=8).map("".join)


@cache
def encoder_for(name, template="none"):
    tokenizer = tiny.tokenizer(tiny.CHATML) if name.startswith("tiny") else AutoTokenizer.from_pretrained(name)
    if name == "tiny with BOS":
        tokenizer.bos_token, tokenizer.add_bos_token = "<pad>", True
    rendering = (
        Rendering("file", TEMPLATES[template], True) if template in TEMPLATES else choose_rendering(tokenizer, template)
    )
    return Encoder(tokenizer, rendering, 10_000)


def one(encoder, example, **options):
    return encoder.encode([example], **options)[0]


def scored_text(encoder, tree, branch=0):
    return [text for text, scored in encoder.show(tree, branch) if scored]


def chat(*said):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]


@pytest.mark.parametrize("name", FAMILIES)
@given(texts, texts, texts, texts)
def test_trunk_plus_branch_is_the_stock_tokenisation(name, prompt, opening, first, second):
    encoder = encoder_for(name)
    end = "" if name in (T5, BERT) else encoder.tokenizer.eos_token  # those two add their own
    tree = one(encoder, Example(prompt, [opening + first, opening + second]))
    for index, answer in enumerate((first, second)):
        assert tree.path(index).tolist() == encoder.tokenizer(prompt + opening + answer + end)["input_ids"]
    assert len(tree.trunk) <= len(encoder.tokenizer(prompt)["input_ids"])


@pytest.mark.parametrize("template", TEMPLATES)
@given(texts, texts, texts)
def test_chats_match_the_stock_template_and_score_no_prompt(template, question, first, second):
    encoder, prompt = encoder_for("tiny with BOS", template), chat("QQ", "<think>x</think>AA", "ZZ" + question)
    tree = one(encoder, Example(prompt, [as_turns(text, "assistant") for text in (first, second)]))
    for index, answer in enumerate((first, second)):
        whole = encoder.tokenizer.apply_chat_template(
            prompt + as_turns(answer, "assistant"), chat_template=TEMPLATES[template]
        )
        assert tree.path(index).tolist() == whole["input_ids"]
        scored = "".join(scored_text(encoder, tree, index))
        assert scored.strip().removesuffix("<|im_end|>").strip() == answer.strip()


@pytest.mark.parametrize("template", TEMPLATES)
def test_sft_scores_every_assistant_turn_with_its_end_token(template):
    encoder, turns = encoder_for("tiny", template), chat("a", "<think>x</think>red", "b", "blue")
    tree = one(encoder, Example(turns[:3], [turns[3:]], all_turns=True))
    first = "red" if template == "rewrites earlier turns" else turns[1]["content"]
    assert scored_text(encoder, tree) == [first + "<|im_end|>", "blue<|im_end|>\n"]


@pytest.mark.parametrize("template", ["none", "plain"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_spelled_control_token_stays_text(name, template):
    encoder = encoder_for(name, template).with_limit(100)
    end = encoder.tokenizer.eos_token or encoder.tokenizer.sep_token
    forged, end_id = (
        one(encoder, Example("Say", [f" yes {end} no"])).path(0).tolist(),
        encoder.tokenizer.convert_tokens_to_ids(end),
    )
    assert forged.count(end_id) == 1
    assert forged[-1] == end_id
    assert encoder.notes["control-tokens"] == 1
    if name not in (T5, BERT) and template == "none":
        assert forged[:-1] == encoder.tokenizer(f"Say yes {end} no", split_special_tokens=True)["input_ids"]


@pytest.mark.parametrize("template", ["none", "auto"])
def test_the_datas_own_eos_and_bos_are_not_doubled(template):
    encoder = encoder_for("tiny with BOS", template)
    assert (
        one(encoder, Example("a", [" b<eos>"])).path(0).tolist() == one(encoder, Example("a", [" b"])).path(0).tolist()
    )
    assert one(encoder_for("tiny with BOS"), Example("<pad>a", [" b"])).path(0).tolist().count(0) == 1


def test_plain_strings_are_wrapped_unless_already_rendered():
    encoder = encoder_for("tiny", "auto")
    rendered = Example("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", ["b<|im_end|>\n"])
    assert one(encoder, rendered).path(0).tolist() == one(encoder, Example("a", ["b"])).path(0).tolist()
    assert encoder.notes["control-tokens"] == 0


def test_built_in_templates_and_tools():
    turns = chat("a", "b")

    def text(*settings):
        return encoder_for(*settings).renderer.draft(Example(turns[:1], [turns[1:]])).candidates[0].text

    assert text("tiny", "simple_concat_with_space") == "a b<eos>"
    assert text("tiny with BOS", "plain") == "<pad>User: a\n\nAssistant: b<eos>"
    assert text("tiny", "chatml") == tiny.tokenizer(tiny.CHATML).apply_chat_template(turns, tokenize=False)
    encoder = Encoder(tiny.tokenizer(), Rendering("file", "{{ tools | tojson }}" + tiny.CHATML, True), 200)
    assert encoder.prompt_text(Example(turns[:1], tools=[{"name": "f"}])).startswith('[{"name": "f"}]')


@pytest.mark.parametrize("template", ["none", "plain"])
@pytest.mark.parametrize("name", FAMILIES)
@given(st.integers(4, 60), st.integers(1, 12))
def test_truncation_takes_from_the_prompts_start(name, template, limit, answer):
    encoder = encoder_for(name, template)
    example = Example("red " * 30 + "tree", [" good" * answer, " bad"])
    whole, tree = one(encoder, example), one(encoder.with_limit(limit), example)
    frame = one(encoder, Example("", example.responses)).longest
    if isinstance(tree, str):
        assert tree == "answer-too-long"
        assert limit <= frame + 1
        return
    assert tree.longest == min(limit, whole.longest)
    assert all(map(np.array_equal, tree.branches, whole.branches))
    opening = len(Tree.sharing(whole.trunk, [one(encoder, Example("blue", [" no"])).trunk]).trunk)
    assert tree.trunk[:opening].tolist() == whole.trunk[:opening].tolist()
    assert tree.trunk[-1] == whole.trunk[-1]


def test_long_chats_lose_their_oldest_exchanges_first():
    encoder, system = encoder_for("tiny", "auto"), as_turns("good", "system")
    short = Example(system + chat("cat", "dog", "tree"), [as_turns("yes", "assistant")])
    long = Example(system + chat("red " * 9, "blue", "cat", "dog", "tree"), short.responses)
    wanted = one(encoder, short)
    assert one(encoder.with_limit(wanted.longest + 3), long).path(0).tolist() == wanted.path(0).tolist()


def test_overlong_choices_and_scoring_that_ignores_siblings():
    encoder, example = (
        encoder_for("tiny").with_limit(12),
        Example("red " * 20, [" good", " bad" * 30], where="f, line 3"),
    )
    assert one(encoder, example, overlong="drop") == "too-long"
    with pytest.raises(InputError, match="line 3: .* above the limit of 12"):
        one(encoder, example, overlong="error")
    (together,), (alone,) = encoder.for_scoring([example]), encoder.for_scoring([Example(example.prompt, [" good"])])
    assert together[0].path(0).tolist() == alone[0].path(0).tolist()
    assert (together[1].longest, together[1].path(0)[-1]) == (12, 1)


def test_rows_are_accounted_for_cached_and_split_by_prompt(tmp_path, monkeypatch):
    rows = [row | {"prompt": tiny.WORDS[i % 10]} for i, row in enumerate(tiny.pairs(40))]
    rows += [
        {"prompt": "a", "chosen": " x" * 99, "rejected": " y"},
        {"prompt": "a", "chosen": " x<eos>", "rejected": " x"},
    ]
    source, encoder = Source(tiny.jsonl(tmp_path / "d.jsonl", rows), "pairs"), encoder_for("tiny").with_limit(30)
    corpus = Corpus.build(source, encoder, "truncate")
    assert (corpus.tally.read, len(corpus), corpus.tally.dropped) == (42, 40, {"answer-too-long": 1, "identical": 1})
    train, held = corpus.split(0.25, 1000, 0)
    assert (len(train), len(held)) == (28, 12)
    assert not {e.prompt for e in train.examples()} & {e.prompt for e in held.examples()}

    monkeypatch.setattr(Encoder, "encode", lambda *_, **__: pytest.fail("encoded again"))
    assert Corpus.build(source, copy.copy(encoder), "truncate")[3][0] == corpus[3][0]
    for changed in (
        (encoder.with_limit(31), "truncate"),
        (encoder, "drop"),
        (encoder_for("tiny with BOS").with_limit(30), "truncate"),
    ):
        with pytest.raises(pytest.fail.Exception):
            Corpus.build(source, *changed)
    tiny.jsonl(tmp_path / "d.jsonl", rows[1:])
    with pytest.raises(pytest.fail.Exception):
        Corpus.build(source, encoder, "truncate")


@pytest.mark.parametrize("name", ["rows.arrow", "keys.bin", "tally.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["shortened", "changed", "missing"])
def test_a_damaged_cache_entry_is_rebuilt(tmp_path, name, damage):
    source = Source(tiny.jsonl(tmp_path / "d.jsonl", tiny.pairs(20)), "pairs")
    whole = Corpus.build(source, encoder_for("tiny"), "truncate")
    wanted = [(example, tree.path(0).tolist()) for example, tree in whole]
    file = whole.path.with_name(name)
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        half = len(content) // 2
        file.write_bytes(content[:half] + (b"" if damage == "shortened" else b"7" * (len(content) - half)))
    rebuilt = Corpus.build(source, encoder_for("tiny"), "truncate")
    assert [(example, tree.path(0).tolist()) for example, tree in rebuilt] == wanted
    assert rebuilt.keys.tolist() == whole.keys.tolist()


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(1, 120))
def test_cut_keeps_every_item_within_the_budget(sizes, budget):
    runs = cut(sizes, budget)
    assert [i for run in runs for i in run] == list(range(len(sizes)))
    assert all(len(run) == 1 or sum(sizes[i] for i in run) <= budget for run in runs)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("Hi", " " * 900 + "a"), ("Hi", "a" + "\n" * 900), ("Hi", "\n" * 900), ("Hi" + " " * 900, "a")],
    ids=["leading", "trailing", "blank", "in the prompt"],
)
def test_whitespace_around_a_message_can_be_cut_for_scoring(prompt, answer):
    encoder = templates.encoder("qwen2_5", False).with_limit(200)
    ((tree,),) = encoder.for_scoring([Example(prompt, [answer])])
    assert tree.longest == 200
    assert tree.path(0).tolist().count(encoder.turn_end) == 3
