"""What the commands give a model, against stock transformers, and what they tell the user about it."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers import processors

import rmkit
from tests import templates, tiny
from tests.templates import CALL, TOOLS, assistant, user

pytestmark = pytest.mark.slow
ONE_STEP = {"max_steps": 1, "eval_share": 0}


def stock_score(folder, *texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    texts = [text if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False) for text in texts]
    with torch.no_grad():
        return pytest.approx(model(**tokenizer(*texts, return_tensors="pt", **options)).logits.item(), abs=1e-4)


def score(model, prompt, answer, **options):
    return rmkit.Scorer(model, device="cpu", **options)([prompt], [answer])[0]


def first_shown(result):
    return "".join(f"[[{text}]]" if scored else text for text, scored in result.summary["details"]["shown"][0][0])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    tokenizer = templates.tokenizer(None, ["[CLS]", "[SEP]"], [])
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("[SEP]", 260), ("[CLS]", 259))
    folder = templates.save(tmp_path_factory.mktemp("bert"), tokenizer, kind="bert", scorer=True)
    settings = {"sep_token": "[SEP]", "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    with open(f"{folder}/tokenizer_config.json", "r+") as file:  # noqa: PTH123
        merged = json.load(file) | settings
        file.seek(0)
        file.truncate()
        json.dump(merged, file)
    return folder


@pytest.mark.hub
def test_a_real_cross_encoder_scores_as_on_its_card():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    question, answer = "Which river runs through Vienna", "The Danube runs through Vienna."
    wanted = stock_score(name, question, answer)
    scorer = rmkit.Scorer(name, device="cpu")
    assert scorer([question, [user(question)]], [answer, [assistant(answer)]]) == [wanted, wanted]


def test_an_encoder_takes_two_texts_and_records_what_it_was_trained_on(run, world, bert):
    assert score(bert, "name a fruit", "pears") == stock_score(bert, "name a fruit", "pears")
    assert score(bert, "name a fruit", "pears", text_pair=False) == stock_score(bert, "name a fruitpears")
    assert score(bert, "a [SEP] b", "c") == stock_score(bert, "a [SEP] b", "c", split_special_tokens=True)
    assert score(bert, "0123456789", "abc", max_length=10) == stock_score(bert, "6789", "abc")
    paired = run("train_rm", model=bert, data=world.pairs, lora=False, **ONE_STEP).path / "model"
    assert score(paired, "a", " b") == stock_score(paired, "a", " b")


def test_an_encoder_from_the_first_release_keeps_its_joined_text_and_resumes_with_it(run, world, bert):
    trained = run("train_rm", model=bert, data=world.pairs, lora=False, text_pair=False, max_steps=2, save_steps=1)
    record = json.loads((trained.path / "model" / "rmkit.json").read_text())
    record["rendering"] = {name: record["rendering"][name] for name in ("name", "template", "wraps_plain")}
    (trained.path / "model" / "rmkit.json").write_text(json.dumps(record))
    assert score(trained.path, "a", " b") == stock_score(trained.path / "model", "a b")

    config = trained.path / "config.yaml"
    config.write_text(config.read_text().replace("text_pair: false\n", ""))
    summary = trained.summary | {"status": "broken"}
    (trained.path / "summary.json").write_text(json.dumps(summary))
    shutil.rmtree(trained.path / "checkpoints" / "step-00000002")
    losses = [step["loss"] for step in trained.steps()]
    assert [step["loss"] for step in run("train_rm", out=trained.path, resume=True).steps()] == losses


@pytest.mark.parametrize("template", [tiny.CHATML, "{{ bos_token }}" + tiny.CHATML], ids=["tokenizer", "both"])
def test_a_reward_model_gets_one_bos(tmp_path, template):
    folder = templates.save(tmp_path, templates.tokenizer(template, adds_bos=True), scorer=True)
    chat = [user("a"), assistant("b")]
    assert score(folder, chat[:1], chat[1:]) == stock_score(folder, chat, add_special_tokens=template == tiny.CHATML)


def test_a_saved_reward_model_has_its_date_written_in(run, world, tmp_path):
    dated = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML
    base = templates.save(tmp_path / "base", templates.tokenizer(dated))
    trained = run("train_rm", model=base, data=world.pairs, lora=False, **ONE_STEP)
    assert "fixed-date" in tiny.codes(trained, "info")
    assert score(trained.path, "a", "b") == stock_score(trained.path / "model", [user("a"), assistant("b")])


def test_another_form_than_a_reward_model_knows_is_converted_or_warned_of(run, world, tmp_path):
    plain = run("train_rm", model=world.lm, data=world.pairs, **ONE_STEP).path
    assert score(plain, [user("a")], [assistant(" b")]) == score(plain, "a", " b")
    long = tiny.jsonl(tmp_path / "long.jsonl", [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}])
    assert "other-form" in tiny.codes(run("score", model=plain, data=long), "warning")
    assert "other-form" in tiny.codes(run("score", model=world.rm, data=long), "warning")

    rows = [{"prompt": [user(row["prompt"])], "chosen": "yes", "rejected": "nay"} for row in tiny.pairs(4)]
    chats = tiny.jsonl(tmp_path / "chats.jsonl", rows)
    on_chats = run("train_rm", model=world.lm, data=chats, chat_template="none", **ONE_STEP)
    assert not tiny.codes(on_chats, "warning")
    assert score(on_chats.path, "a", "b") == score(on_chats.path, [user("a")], [assistant("b")])


@pytest.mark.parametrize("command", ["inspect", "score", "dpo"])
def test_a_prompt_that_runs_into_its_answer_is_noticed_in_any_row(run, world, tmp_path, command):
    rows = [*tiny.pairs(3), {"prompt": "Какого цвета небо?", "chosen": "Синее", "rejected": "Да"}]
    options = (
        {"model": world.rm} if command == "score" else {"model": world.lm} | (ONE_STEP if command == "dpo" else {})
    )
    assert "no-separator" in tiny.codes(run(command, data=tiny.jsonl(tmp_path / "a.jsonl", rows), **options))
    assert "no-separator" not in tiny.codes(run(command, data=tiny.jsonl(tmp_path / "b.jsonl", rows[:3]), **options))


def test_tools_go_through_the_tool_template_also_after_saving(run, tmp_path):
    named = {"default": tiny.CHATML, "tool_use": "{{ tools | tojson }}" + tiny.CHATML}
    base = templates.save(tmp_path / "base", templates.tokenizer(named))
    data = tiny.jsonl(tmp_path / "a.jsonl", [{"messages": [user("a"), assistant("b")], "tools": TOOLS}])
    trained = run("train_sft", model=base, data=data, **ONE_STEP)
    for model in (base, trained.path):
        result = run("inspect", model=model, data=data)
        assert ("Lists crossings." in first_shown(result), tiny.codes(result, "warning")) == (True, set())
    assert transformers.AutoTokenizer.from_pretrained(trained.path / "model").chat_template == named


def test_template_variables_come_from_the_flag_and_the_row(cli, run, tmp_path):
    model = templates.save(tmp_path / "m", templates.tokenizer(templates.source("qwen3_5_think")))
    row = {"messages": [user("a"), assistant("b")]}
    off = {"enable_thinking": False}
    data = tiny.jsonl(tmp_path / "a.jsonl", [row])
    assert "<think>\n[[" in first_shown(run("inspect", model=model, data=data))
    words = ["--model", model, "--data", data, "--chat-template-kwargs", json.dumps(off), "--out", tmp_path / "flag"]
    assert cli("inspect", *words)[0] == 0
    own = tiny.jsonl(tmp_path / "b.jsonl", [row | {"chat_template_kwargs": off}])
    by_row = run("inspect", model=model, data=own, chat_template_kwargs={"enable_thinking": True})
    for result in (rmkit.Run.open(tmp_path / "flag"), by_row):
        assert first_shown(result).endswith("</think>\n\n[[b<|im_end|>\n]]")
    misspelt = run("inspect", model=model, data=data, chat_template_kwargs={"enable_thinkin": False})
    assert tiny.codes(misspelt, "warning") == {"unused-template-kwargs"}


@pytest.mark.parametrize("command", ["inspect", "score", "check_sft", "online_dpo"])
def test_a_row_that_a_template_rejects_is_a_bad_row(run, world, tmp_path, command):
    strict = templates.tokenizer(templates.source("gemma3"))
    model = templates.save(tmp_path / "m", strict, scorer=command in ("score", "online_dpo"))
    rows = [{"prompt": [user(word)], "completion": "b"} for word in tiny.WORDS[:8]]
    rows[5]["prompt"] = [user("a"), user("again")]
    options = {"model": model, "data": tiny.jsonl(tmp_path / "a.jsonl", rows)}
    options |= {"max_new_tokens": 3} if command in ("check_sft", "online_dpo") else {}
    if command == "online_dpo":
        options |= {"model": world.chat, "reward_model": model, "preflight": False} | ONE_STEP
    with pytest.raises(rmkit.InputError, match="line 6: the chat template refuses .* alternate .* --skip-bad-rows"):
        run(command, **options)
    data = run(command, skip_bad_rows=True, **options).summary["data"]
    assert (data["read"], data["kept"], data["dropped"]) == (8, 7, {"bad-row": 1})


def test_what_a_template_loses_is_counted_and_named_in_training(run, tmp_path):
    model = templates.save(tmp_path / "m", templates.tokenizer(templates.source("gemma3")))
    rows = [{"messages": [user(word), assistant("b")]} for word in tiny.WORDS[:7]]
    rows.append({"messages": [user("When?"), assistant("", tool_calls=[CALL])]})
    result = run("train_sft", model=model, data=tiny.jsonl(tmp_path / "a.jsonl", rows), **ONE_STEP)
    (lost,) = (finding for finding in result.findings if finding.code == "template-loses")
    assert lost.message == f"The chat template of {model} leaves out the tool call, or part of it, in 1 rows."
    assert (result.summary["data"]["dropped"], result.metrics["train_rows"]) == ({"answer-lost": 1}, 7)


def test_text_that_the_tokenizer_cannot_read_is_reported(run, tmp_path):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tiny.WORDS])}
    model = templates.save(tmp_path / "m", transformers.BertTokenizer(vocab=vocabulary), kind="bert", scorer=True)
    foreign = tiny.jsonl(tmp_path / "a.jsonl", [{"prompt": "the cat", "completion": "кошка сидела тут"}])
    known = tiny.jsonl(tmp_path / "b.jsonl", [{"prompt": "the cat", "completion": "sat on the mat 🙂"}])
    assert [tiny.codes(run("score", model=model, data=data), "warning") for data in (foreign, known)] == [
        {"unknown-tokens"},
        set(),
    ]
