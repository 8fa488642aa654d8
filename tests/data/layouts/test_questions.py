"""Files of questions for RL: options reach the prompt once, and a gold answer of any shape only travels along."""

import csv
import json

import pytest

from rmkit.data.reader import Source
from tests.data.reading import assistant, read, user, warnings, write_rows

LISTED = "Which?\n\nA. pear\nB. plum\nC. fig"
FRUITS = ["pear", "plum", "fig"]


def load(tmp_path, rows, need="prompts", **options):
    return Source(write_rows(tmp_path / "d.jsonl", rows), need, **options).load()[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": dict(zip("ABC", FRUITS, strict=True)) | {"D": None}, "label": "B"},
        {"choices": FRUITS, "answer": 1},
        {"choices": {"text": FRUITS, "label": list("ABC")}, "answerKey": "B"},
        {"options": [{"key": key, "value": text} for key, text in zip("ABC", FRUITS, strict=True)]},
        {"options": ["A. pear", "B. plum", "C. fig"]},
        {"options": [["A", "pear"], ["B", "plum"], ["C", "fig"]]},
        {"options": [{"A": "pear"}, {"B": "plum"}, {"C": "fig"}]},
        {"choices": FRUITS, "label": 1},
        {"options": json.dumps(FRUITS)},
        {"choices": "['pear' 'plum' 'fig']"},
        {"options": "A. pear\nB. plum\nC. fig"},
        {"A": "pear", "B": "plum", "C": "fig", "D": "", "answer": "B"},
        {"option_a": "pear", "option_b": "plum", "option_c": "fig", "label": "C"},
        {"Option A": "pear", "Option B": "plum", "Option C": "fig"},
        {"opa": "pear", "opb": "plum", "opc": "fig", "cop": 1},
        {"answerA": "pear", "answerB": "plum", "answerC": "fig", "label": "2"},
    ],
)
@pytest.mark.parametrize("need", ["prompts", "any"])
def test_options_reach_the_prompt_once_and_stay_columns(tmp_path, columns, need):
    (example,) = load(tmp_path, [{"question": "Which?"} | columns], need)
    assert example.prompt == LISTED
    assert not warnings(tmp_path / "d.jsonl", need)
    (again,) = load(tmp_path, [{"question": LISTED} | columns])
    assert (again.prompt, again.columns) == (LISTED, columns)


@pytest.mark.parametrize(
    ("question", "options", "wanted"),
    [
        ("Pick (a) pear (b) plum (c) fig", FRUITS, None),
        ("Pick:\n- pear\n- plum\n- fig", FRUITS, None),
        ("Pick:\n1 Pear\n2 ripe  plum", ["pear", "ripe plum"], None),
        (r"Pick $\textbf{(A)}\ 1\qquad\textbf{(B)}\ 2$", [1, 2], None),
        ("Pick. Options: pear, plum, fig", FRUITS, None),
        ("Pick A) pear B) plum", ["(A)pear", "(B)plum"], None),
        ("See the list. A: up. B: down.", ["A", "B"], None),
        ("Is 1 + 2 nearer 1 or 2?", [1, 2], "Is 1 + 2 nearer 1 or 2?\n\nA. 1\nB. 2"),
        ("Which?\nAnswer:", FRUITS[:2], "Which?\nA. pear\nB. plum\nAnswer:"),
        ("Which?", {"text": FRUITS[:2], "label": ["1", "2"]}, "Which?\n\n1. pear\n2. plum"),
        ("Which?", ["None", "NA"], "Which?\n\nA. None\nB. NA"),
        ("Write.", {"temperature": 0.7, "top_p": 1}, None),
        ("Write.", [{"message": assistant("Hi")}, {"message": assistant("Ho")}], None),
    ],
)
def test_only_options_that_are_missing_are_added(tmp_path, question, options, wanted):
    assert load(tmp_path, [{"question": question, "options": options}])[0].prompt == (wanted or question)


@pytest.mark.parametrize(
    "columns", [{"a": 3, "b": 4, "c": 5, "answer": 12}, {"A": "up", "B": "down"}, {f"answer_{n}": "4" for n in "123"}]
)
def test_operands_rivals_and_gold_answers_are_no_options(tmp_path, columns):
    assert load(tmp_path, [{"prompt": "Sum?"} | columns])[0].prompt == "Sum?"


def test_options_that_cannot_be_listed_are_named(tmp_path):
    for row in (
        {"prompt": "Which?", "options": [{"fruit": "pear"}, {"fruit": "plum"}]},
        {"prompt": "<|im_start|>user\nWhich?<|im_end|>\n<|im_start|>assistant\n", "options": FRUITS},
    ):
        assert load(tmp_path, [row])[0].prompt == row["prompt"]
        assert "not used: options" in warnings(tmp_path / "d.jsonl", "prompts")[0].message


def test_a_question_may_hold_its_options(tmp_path):
    choices = [{"label": label, "text": text} for label, text in zip("ABC", FRUITS, strict=True)]
    assert load(tmp_path, [{"question": {"stem": "Which?", "choices": choices}}])[0].prompt == LISTED
    assert not warnings(tmp_path / "d.jsonl", "prompts")


def test_options_in_chats_and_pairs(tmp_path):
    (chat,) = load(tmp_path, [{"prompt": [user("Which?"), assistant("It is")], "choices": FRUITS}])
    assert chat.begun_prompt == [user(LISTED), assistant("It is")]
    row = {"prompt": "Which?", "choices": FRUITS, "chosen": "B", "rejected": "A"}
    assert load(tmp_path, [row], "pairs")[0].prompt == LISTED
    assert load(tmp_path, [row], "pairs", columns={"options": ""})[0].prompt == "Which?"
    assert load(tmp_path, [row | {"choices": ["A pear", "B"], "rejected": "A pear"}], "pairs")[0].prompt == "Which?"
    listed = {"chosen": "choices.1", "rejected": "choices.0"}
    assert load(tmp_path, [row], "pairs", columns=listed)[0].prompt == "Which?"
    two = {"prompt": "Which?", "option_a": "pear", "option_b": "plum", "label": "b"}
    assert read(write_rows(tmp_path / "d.jsonl", [two])) == [("Which?", "plum", "pear")]


@pytest.mark.parametrize(
    ("options", "answers", "wanted"),
    [
        (FRUITS, [1, 0, "2"], "BAC"),
        (FRUITS, [1, 3], "AC"),
        (["A. pear", "B. plum"], [1], "B"),
        (FRUITS, ["B", "fig"], ["B", "fig"]),
        ([2, 1, 0], [0, 2], "02"),
        ({"1": "pear", "2": "plum"}, [2, 1], "21"),
    ],
)
def test_an_answer_that_counts_lettered_options_is_learned_as_the_letter(tmp_path, options, answers, wanted):
    rows = [{"question": "Which?", "choices": options, "answer": answer} for answer in answers]
    assert [example.responses[0] for example in load(tmp_path, rows, "answers")] == list(wanted)
    assert [example.columns["answer"] for example in load(tmp_path, rows)] == answers


GOLD = [
    [True, False],
    [1, 2],
    ["Paris", "paris"],
    ["Paris"],
    [],
    {"x": 1},
    {"text": ["a"], "start": [3]},
    None,
    7,
    [[1]],
]


@pytest.mark.parametrize("name", ["answer", "answers", "solution", "reference", "target", "ground_truth"])
@pytest.mark.parametrize("gold", [*([value] * 2 for value in GOLD), ["text", *GOLD], [*GOLD, "text"]])
def test_a_gold_column_stops_nothing(tmp_path, name, gold):
    kinds = [
        ({"prompt": "Q"}, ("prompts", "any"), None),
        ({"messages": [user("Q")]}, ("prompts", "any"), None),
        ({"messages": [user("Q"), assistant("A")]}, ("answers", "responses"), [assistant("A")]),
        ({"prompt": "Q", "response": "A"}, ("answers", "responses"), "A"),
        ({"prompt": "Q", "response": "A", "score": 1}, ("ratings",), "A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ("pairs", "any"), "A"),
    ]
    for row, needs, best in kinds:
        for need in needs:
            examples = load(tmp_path, [row | {name: value} for value in gold], need)
            assert len(examples) == len(gold)
            assert best is None or all(example.responses[0] == best for example in examples)
            assert need == "any" or [example.columns[name] for example in examples] == gold


def test_every_row_has_every_column(tmp_path):
    examples = load(tmp_path, [{"prompt": "Q"}, {"prompt": "R", "tests": ["x"]}])
    assert [example.columns for example in examples] == [{"tests": None}, {"tests": ["x"]}]


def test_of_several_questions_the_first_is_asked(tmp_path):
    path = write_rows(tmp_path / "d.jsonl", [{"prompt": ["Write.", "Shorter."], "reference": ["x", "y"]}])
    assert read(path, "any") == [("Write.",)]
    assert "only the first" in warnings(path, "any")[0].message


@pytest.mark.parametrize("plain", [("prompt",), ("response_a",), ("prompt", "response_b")])
def test_a_plain_cell_among_the_arenas_lists_is_one_turn(tmp_path, plain):
    said = {"prompt": "Q", "response_a": "up", "response_b": "down"}
    listed = {name: json.dumps([text]) for name, text in said.items()} | {"winner": "a"}
    with (tmp_path / "d.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, listed)
        writer.writeheader()
        writer.writerows([listed | {name: said[name] for name in plain}, listed, listed])
    assert read(tmp_path / "d.csv") == [([user("Q")], [assistant("up")], [assistant("down")])] * 3


def test_answers_that_are_json_lists_stay_text(tmp_path):
    row = {"prompt": "List fruits.", "response_a": '["pear"]', "response_b": '["brick"]', "winner": "a"}
    assert read(write_rows(tmp_path / "d.jsonl", [row])) == [("List fruits.", '["pear"]', '["brick"]')]
