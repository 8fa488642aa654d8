"""Each checker, in this process, on answers as models write them and as a policy might learn to."""

import io

import numpy as np
import pandas as pd
import pytest

from rmkit.rewards.checkers.answers import BadReference
from rmkit.rewards.checkers.instructions import KINDS, follows
from rmkit.rewards.checkers.references import Problem
from rmkit.rewards.checkers.table import CHECKERS

QUESTION = "Ann has 7 bags and 12 friends. How many apples does she buy?"


def check(name, completion, prompt=QUESTION, **columns):
    checker = CHECKERS[name]
    return checker.check(checker.find_reference(Problem(prompt, columns)), completion, prompt)


RIGHT_TWELVE = [
    *("The answer is 12!", "The answer is 13. Wait, that is wrong. It is 12.", '{"answer": 12}'),
    *("12", "12.0", "$12", "12 apples.", "**12**", "twelve", "x = 12", r"\boxed{12}", r"$\boxed{\text{12}}$", "+12"),
    *("The answer is 12.", "Answer: 12", "**Answer:** 12", "**Final Answer**\n\n12", "#### 12", "3 * 4 = 12", "24/2"),
    *("<answer>12</answer>", "<think>13? 14?</think>12", "It is 13.</think>\nShe buys 12 apples.", "12<|im_end|>"),
    *("The answer is 12, because 3 times 4 is not 13.", "The answer is 12 (3 bags of 4).", "It is 12, not 13."),
    *(r"\boxed{13}. Wait, I miscounted. \boxed{12}", "The answer is 13. Actually, the answer is 12.", "１２"),
    *(r"\boxed{12} and so \boxed{12.0}", r"\boxed{12}. Actually, the answer is correct.", r"\boxed{12 \text{ cm}^2}"),
    *("#### Step 1\nShe has 3 bags.\n#### Step 2\nShe buys 12.", "#### 12\n\nQuestion: And 2 + 2?\n#### 4"),
    *("The answer is the product of 3 and 4.\nSo the answer is 12.", "The answer is 3 x 4 = 12.", "答案是12。"),
    *("She buys **12** apples in 3 shops.", "She buys 12 apples.\nI hope that one of these helps!", "12 m"),
    *(r"The final answer is $12$. I hope it is correct.", "So she pays $5 + $7 = $12.", r"\boxed{\frac{24}{2}}"),
    *(r"First \boxed{3}, then 4. Final answer: \boxed{12}", "Answer:\n$$\n12\n$$", "1. Add 5 and 7.\n2. We get 12."),
    *(r"\boxed{12}, or equivalently a dozen", "<answer>She buys 12 apples.</answer>", r"\boxed{\boxed{12}}"),
    *("Answer: She has 5 red apples. 5 + 7 = 12. So she buys 12.", "Answer:\n1. Red: 2 + 3 = 5\n2. In all: 12"),
    *("To find the answer: add 5 and 7. She buys 12.", "Answer: She buys 12 apples.\nCheck: 12 - 7 = 5"),
    *('{"answer": "12", "confidence": 0.9}', "Ответ: 12 яблок.", "정답은 12입니다.", r"\boxed{\textbf{(C) } 12}"),
]
WRONG_TWELVE = [
    *("Answer: She has 12 red apples. 12 + 1 = 13. So she buys 13.", '{"answer": 13, "steps": 12}', "12 xy"),
    *(r"\boxed{12 \times 3}", "The answer is 12. Wait, that is wrong. It is 13.", "So we get x + 12."),
    *("", "Solution:", "13", "-12", "120", "1.2", "112", "12.01", "12 million", "12/5", "12x", "12m + 1", "not 12"),
    *("12 or 13", "13 or 12", "11, 12", "The answer is 12 or 13.", "The answer is 13 or 12.", "11-12", "3 4"),
    *("It is either 13 apples or 12 apples.", "Maybe 13. Maybe 12.", "It could be 11, or it could be 12."),
    *(r"\boxed{13} \boxed{12}", r"\boxed{12} \boxed{13}", r"\boxed{12, 13}", r"\boxed{12 \text{ or 13}}"),
    *(r"\boxed{12} or 13", r"13 or \boxed{12}", "The answer is 12. Or maybe 13.", "#### 13\n#### 12", "12 or more"),
    *("The answer is 13. The answer is 12.", "<answer>13</answer><answer>12</answer>", r"\boxed{12 \pm 1}"),
    *("<think>The answer is 12.", r"<think>\boxed{12}</think>", r"<think>\boxed{12}</think>13", "Is it 12?"),
    *(QUESTION, QUESTION.upper(), "Ann has 7 bags and 12 friends.", r"\boxed{12}. Wait, no. The answer is 13."),
    *("The answer is not 12.", "between 11 and 12", r"\boxed{x > 12}", "The answer is 12 or thirteen."),
    *(" ".join(map(str, range(300))), " ".join(map(str, range(13))), "\n".join(map(str, range(13)))),
    *("Answer: " + ", ".join(map(str, range(12, 300))), r"\boxed{\text{not } 12}", r"\boxed{12 apples, 13 apples}"),
]


@pytest.mark.parametrize("completion", RIGHT_TWELVE + WRONG_TWELVE)
def test_math_reads_the_final_answer(completion):
    assert check("math", completion, answer="12").correct is (completion in RIGHT_TWELVE)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1234567", r"\boxed{1{,}234{,}567}", "1,234,568"),
        ("1,000", "She has $1000.", "100"),
        ("0.5", r"50\%", "5%"),
        ("50%", "1/2", "0.5%"),
        ("0.0000001", r"1 \times 10^{-7}", "0.0000002"),
        ("0.0000001", r"\boxed{10^{-7}}", r"\boxed{10^{-8}}"),
        ("1/3", r"0.\overline{3}", "0.33"),
        ("6.46", "84/13", "6.461"),
        ("5 cm", "5 centimeters", "5 m"),
        ("2 N", "2 newtons", "2 K"),
        ("2 N", "A mass of 2 kg needs 2.", "The force is 2K."),
        ("2 N", r"\boxed{2} N", r"$\boxed{2}$ kN"),
        ("2", "It is 2 N.", "It is 3 N."),
        ("2 J", "2 N m", r"\boxed{2 \text{ W}}"),
        ("5 m/s^2", "It is 5 meters per second squared.", "It is 5 m/s."),
        ("5 miles", "She runs 5 miles a day.", "She runs 5 km a day."),
        ("12 cm^2", "It is 12 cm^2.", "It is 12 cubic centimeters."),
        ("20°C", "20 degrees", "It is 20 degrees Fahrenheit."),
        ("12 g", "12 g C", "12 kg C"),
        ("30 km/h", "It goes 30 kilometers in an hour.", "It goes 30 miles in an hour."),
        ("45°", r"\frac{\pi}{4} radians", "45 radians"),
        ("2 people", "2 students", "3 people"),
        ("3 m, 5 s", "5 s, 3 m", "3 m, 5 K"),
        (r"2\sqrt{3} cm", r"\sqrt{12} centimeters", r"2\sqrt{3} km"),
        ("2^{10}", "It is 1024 N.", "It is 1023 N."),
        ("3.5", r"3\frac{1}{2}", "3/2"),
        (0.1 + 0.2, "0.3", "0.31"),
        ("4:30", "At 4:30.", "2:15"),
        ("101_2", "101_{2}", "101_3"),
        ("0.5", r"\sin 30^\circ", r"\sin 30"),
        ("2m", "m + m", "2"),
        (r"2\sqrt{3}", r"The side is $\sqrt{12}$ long.", r"2\sqrt{2}"),
        (r"2\sqrt{3}", "The answer is 2√3.", "2"),
        (r"\frac{\pi}{6}", r"30^\circ", "30"),
        ("2^{100}", str(2**100), str(2**100 + 1)),
        ("x^2 - 1", "(x - 1)(x + 1)", "(x - 1)^2"),
        ("x", r"\frac{2x}{2}", r"\sqrt{x^2}"),
        ("2, 3", "x = 3 or x = 2", "2, 3, 4"),
        ("2, 3", r"The roots are \boxed{3} and \boxed{2}.", r"\boxed{2}"),
        ("2, 3", "The roots are 2 and 3.", "The roots are 1, 2 and 3."),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", r"\boxed{\{1, 2, 3\}}"),
        (r"1 \pm \sqrt{2}", r"1 - \sqrt{2}, 1 + \sqrt{2}", r"1 + \sqrt{2}"),
        ("(2, 3)", "x = 2, y = 3", "(3, 2)"),
        ("(3, 2)", r"\left(3, 2\right)", "3 or 2"),
        ("x = 1, y = 2", "y = 2, x = 1", "x = 2, y = 1"),
        ("[1, 2]", r"1 \le x \le 2", "1"),
        (r"(-\infty, 1) \cup (3, \infty)", "x < 1 or x > 3", "x < 1"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{bmatrix}1\\2\end{bmatrix}", "1, 2"),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", r"\boxed{Evelyn, Carla}"),
        ("no solution", r"\boxed{\text{No solution}}", "0"),
        (r"\frac{1}{2} mv^2", r"\frac{m v^2}{2}", "1/2"),
        ("3 + 4i", "4i + 3", "3 - 4i"),
        ("y = 2x + 1", "y - 2x = 1", "y = 2x"),
    ],
)
def test_math_compares_values(reference, right, wrong):
    assert check("math", right, answer=reference).correct is True
    assert check("math", wrong, answer=reference).correct is False


@pytest.mark.parametrize(
    "columns",
    [
        {"Answer": 12},
        {"answer": np.int64(12)},
        {"answer": 12.0},
        {"answer": "3 * 4 = <<3*4=12>>12\n#### 12"},
        {"solution": r"First $\boxed{3}$ bags. So there are $\boxed{12}$."},
        {"answer": None, "solution": "The answer is 12."},
        {"answer": "12", "solution": r"\boxed{13}"},
        {"reward_model": {"style": "rule", "ground_truth": "12"}},
        {"reward_model": "{'ground_truth': array(['12'], dtype=object), 'style': 'rule'}"},
        {"reward_model.ground_truth": "12"},
        {"answers": np.array(["14", "12"])},
        {"answer": '["14", "12"]'},
        {"answers": {"text": ["12"], "answer_start": [13]}},
    ],
)
@pytest.mark.parametrize("name", ["math", "text"])
def test_the_reference_is_found(name, columns):
    assert [check(name, said, **columns).correct for said in ("12", "13")] == [True, False]


def test_a_named_column_is_the_only_one_read():
    find = CHECKERS["math"].find_reference
    assert find(Problem("", {"answer": 1, "meta": {"key": 0}}, "meta.key")) == ["0"]
    with pytest.raises(BadReference, match="no column anser.*Did you mean 'answer'"):
        find(Problem("", {"answer": 1}, "anser"))
    with pytest.raises(BadReference, match="answer is empty"):
        find(Problem("", {"answer": float("nan")}))


@pytest.mark.parametrize("reference", [r"\frac{1}{", "Add the 3 bags to the 4 boxes to find how many there are."])
def test_an_unreadable_reference_is_no_wrong_answer(reference):
    assert [check("math", said, answer=reference).correct for said in ("4", "")] == [None, None]


def test_reasoning_that_the_prompt_opened_has_to_close():
    assert not check("math", "12", QUESTION + "<think>\n", answer=12).correct
    assert check("math", "13</think>12", QUESTION + "<think>\n", answer=12).correct


CITIES = ["London", "Paris", "New York", "Rome"]
ASKED = "Which is the capital of France?\nA. London\nB. Paris\nC. New York\nD. Rome"
RIGHT_B = [
    *("B", "b", "(B)", "B.", "**B**", "B) Paris", "Paris", r"\boxed{\text{B}}", "Answer: B", "The answer is (b)."),
    *("A capital is a seat of government. I pick B.", "The answer is B, because A is in England.", "B, not A."),
    *("A is wrong. C is wrong. B fits.", "A. London: no\nB. Paris: yes\nAnswer: B", "It is Paris.", "Option B"),
    *("Answer: A. Wait, that is England. Answer: B", "<think>A?</think>B", "B. Paris\nLondon is in England."),
    *("The answer is B. London is in England.", "Rome is in Italy.\n\n**B**", "正确答案是B选项"),
    '{"reasoning": "London is in England.", "answer": "B"}',
]
WRONG_B = [
    *("A或B", "A\nB"),
    *("", "A", "A, B, C, D", "ABCD", "A or B", "B or C", "The answer is B or C.", "B/C", "A\nB\nC\nD", "B. London"),
    *(r"\boxed{A} \boxed{B}", "Not B.", "Paris or Rome", ASKED, "<think>B", "Answer: A\nAnswer: B", "b, c"),
    "Answer: B. Or maybe C.",
]


@pytest.mark.parametrize("completion", RIGHT_B + WRONG_B)
def test_choice_reads_one_pick(completion):
    assert check("choice", completion, ASKED, answer="B").correct is (completion in RIGHT_B)


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": 1, "choices": CITIES},
        {"answer": "1", "choices": str(np.array(CITIES))},
        {"answer": "paris", "options": CITIES},
        {"answer": "(b)"},
        {"answerKey": "B", "choices": {"text": CITIES, "label": list("ABCD")}},
        {"answer": "Paris", "A": "London", "B": "Paris", "C": "Rome"},
        {"answer": 1, "choices": [4, 1.5, 1, 2]},
    ],
)
def test_a_choice_is_a_letter_an_index_or_a_text(columns):
    assert [check("choice", said, **columns).correct for said in "ABC"] == [False, True, False]


def test_choices_that_count_from_one_or_are_several():
    find = CHECKERS["choice"].find_reference
    assert find(Problem("", {"answer": 2, "choices": CITIES}, first_index=1))["labels"] == ["B"]
    assert [check("choice", said, answer="AC").correct for said in ("C and A", "A", "A, B, C")] == [True, False, False]
    with pytest.raises(BadReference, match="not the letter"):
        find(Problem("", {"answer": "E", "choices": CITIES}))


CAPITAL = "What is the capital of France?"
RIGHT_PARIS = [
    *("Paris", "paris.", "The capital of France is Paris.", "Paris, France", r"\boxed{\text{Paris}}", "**Paris**"),
    *("It is Paris, not Lyon.", "Lyon. No, wait, it is Paris.", "Paris. It lies on the Seine.", "Sure!\nParis"),
    *("Lyon is large, and so is Nice.\nAnswer: Paris", "Paris, the largest city in the country, is the capital."),
    *("Good question.\nIt must be Paris, I am sure of that.", "France has a famous capital. We all know Paris well."),
]
WRONG_PARIS = [
    *("Paris and Lyon", "Paris, Lyon", "paris lyon nice lille", "Paris is not the answer; Lyon is."),
    *("", "Lyon", "Parisian", "Paris or Lyon", "Lyon or Paris", "Lyon, Paris, Nice", "Lyon\nParis\nNice", CAPITAL),
    *("1. Lyon\n2. Paris\n3. Nice", "Lyon Paris Nice Lille", "It is not Paris.", "Maybe Paris. Maybe Lyon."),
    *("The capital is Lyon. The capital is Paris.", "It could be Lyon, Paris or Nice.", "<think>Paris</think>Lyon"),
    *("Paris is large.\nAnswer: Lyon", "Is it Paris?", "Paris/Lyon", "Paris. No, wait, it is Lyon."),
    *("The capital of France is Lyon, Nice, Paris and Lille.", r"\boxed{Lyon} \boxed{Paris}", "Paris; Lyon; Nice"),
    *(
        "Paris Lyon",
        "Lyon\nTourists like Paris a lot.",
        "Isle of Man\nParis",
        "Paris or the city with the most bridges",
    ),
    *("The capital of France is Lyon. Some people say Paris.", "Lyon - Paris - Nice", "Capital: Paris Lyon"),
    '{"thought": "Paris", "answer": "Lyon"}',
]


@pytest.mark.parametrize("completion", RIGHT_PARIS + WRONG_PARIS)
def test_text_needs_one_answer(completion):
    assert check("text", completion, CAPITAL, answer=["Paris"]).correct is (completion in RIGHT_PARIS)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("Zoë Anne Marsh", "It was Zoe Marsh.", "Zoe Beth Marsh"),
        ("New York Giants", "the New York Giants won", "New York Jets"),
        ("4 July 1776", "On July 4th, 1776.", "July 5, 1776"),
        ("no", "No, it is not.", "I have no idea."),
        ("1969", "In 1969.", "1968 1969"),
        ("seven", "7", "17"),
        ("kidneys", "the kidney", "the kid"),
        ("1969", "1969", "1969.5"),
        ("Shakespeare", "William Shakespeare", "Shakespeare Marlowe"),
        ("Pacific", "Pacific Ocean", "Pacific Atlantic"),
        ("Ada Lovelace", "It was Ada Lovelace OBE.", "It was Ada Lovelace Alan Turing."),
        ("5", "It is 5.", "It is -5."),
        ("Austria", "austria", "Australia"),
        ("北京", "首都是北京。", "南京"),
        ("C++", "It is C++.", "C"),
        ("The The", "the the", "Them"),
        ("red, green and blue", "Blue, red and green", "red and green"),
        ("Henry VIII", "King Henry VIII", "Henry VII"),
        ("Virginia", "In Virginia.", "West Virginia"),
        ("toxic", "Toxic", "non-toxic"),
        ("5", "5 people", "5 million"),
        ("yes", "Yes it is", "No it isn't"),
        ("1/2", "1 out of 2", "It is 2/1."),
        ("(1, 2)", "(1,2)", "(2, 1)"),
        ("a 3-2 win in 1998", "In 1998, a 3-2 win", "In 1998, a 2-3 win"),
        ("1914-1918", "It ended in 1918, having begun in 1914.", "1918 to 1914"),
        ("season 3 episode 5", "the fifth episode of the third season", "Season 5, Episode 3"),
        ("2 apples and 3 pears", "3 pears and 2 apples", "3 apples and 2 pears"),
        ("seasons 3 and 5", "seasons 5 and 3", "seasons 5 and 4"),
        ("10 km and 20 km", "20 km and 10 km", "20 km"),
        ("2020-01-05", "05/01/2020", "2020-05-01"),
        ("12/25/2020", "25/12/2020", "12/26/2020"),
    ],
)
def test_text_allows_other_forms_but_no_near_miss(reference, right, wrong):
    assert [check("text", said, "Say it.", answer=reference).correct for said in (right, wrong)] == [True, False]


@pytest.mark.parametrize(
    "prompt",
    [
        "Is this positive, negative or neutral?\nThese shoes are great.",
        "Which are you, as a reader? Labels: positive, negative, neutral",
        "Pick a label.\n- positive\n- negative\n- neutral",
    ],
)
def test_naming_all_the_options_earns_nothing(prompt):
    labels = ["positive", "negative", "neutral"]

    def paid(said):
        return [label for label in labels if check("text", said, prompt, answer=label).correct]

    assert [paid(joint.join(labels[:2])) for joint in (" ", ", ", " and ", "! ", ": ")] == [[]] * 5
    assert paid("It is neutral, rather than negative.") == ["neutral"]


def test_only_the_question_says_whether_a_list_is_wanted():
    assert not check("text", "red, green, blue", "Name the colour. These shoes are new.", answer="green").correct
    assert check("text", "red, green, blue", "What are the colours?", answer="green").correct
    assert check("text", "Paris is larger than Lyon.", "Which is larger, Paris or Lyon?", answer="Paris").correct


SCHEMA = {"type": "object", "properties": {"age": {"$ref": "#/$defs/n"}}, "required": ["age"]}
SCHEMA["$defs"] = {"n": {"type": "number"}}
RIGHT_JSON = ['{"age": 3}', '```json\n{"age": 3}\n```', 'Here: {"age": 3}. Bye.', '<think>{}</think>{"age": 3}']
WRONG_JSON = ["", "{}", '{"age": "3"}', '{"age": NaN}', '{"age": "", "age": 3}', '{"a": {"age": 3}', "[" * 100_000]
WRONG_JSON += ['{"age": 3} {"age": 4}', '<think>{"age": 3}', "{'age': 3}"]


@pytest.mark.parametrize("completion", RIGHT_JSON + WRONG_JSON, ids=lambda text: text[:30])
def test_json_is_one_value_that_fits(completion):
    assert check("json", completion, schema=SCHEMA).correct is (completion in RIGHT_JSON)


def test_a_schema_that_checks_nothing_or_points_outside_fails(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    for schema in ({"age": 3}, {"type": "cat"}, {"$ref": (tmp_path / "any.json").as_uri()}):
        assert check("json", "{}", answer=schema).correct is None


INSTRUCTIONS = [
    ("capital_word_frequency", {"capital_relation": "at least", "capital_frequency": 2}, "A B-C d", "B-C d"),
    ("english_capital", {}, "THE WEATHER IS NICE TODAY", "THE WEATHER IS NICE today"),
    ("english_lowercase", {}, "the weather is nice today", "das wetter ist heute schön"),
    ("repeat_prompt", {"prompt_to_repeat": "Say hi."}, "say hi. Hi", "Hi. Say hi."),
    ("two_responses", {}, "a\n******\nb", "a\n******\na"),
    ("number_placeholders", {"num_placeholders": 2}, "[a] [b]", "[a]"),
    ("postscript", {"postscript_marker": "P.P.S"}, "a\np. p. s b", "a\nP.S. b"),
    ("constrained_response", {}, "My answer is no.", "My answer is no. My answer is yes."),
    ("json_format", {}, "```JSON\n[1]\n```", "Here: [1]"),
    ("multiple_sections", {"section_spliter": "Part", "num_sections": 2}, "Part 1 a Part 2", "Part 1 a Part"),
    ("number_bullet_lists", {"num_bullets": 2}, "* a\n- b\n**c**", "* a\n* b\n* c"),
    ("number_highlighted_sections", {"num_highlights": 2}, "*a* **b**", "**a** * *"),
    ("title", {}, "<<a>>", "<< >>"),
    ("existence", {"keywords": ["C++", "b"]}, "c++ B", "c b"),
    ("forbidden_words", {"forbidden_words": ["cat"]}, "cats", "a Cat."),
    ("frequency", {"keyword": "ab", "relation": "less than", "frequency": 2}, "ab", "ab AB"),
    ("letter_frequency", {"letter": "#", "let_relation": "at least", "let_frequency": 2}, "##", "#"),
    ("response_language", {"language": "de"}, "Das Wetter ist heute schön.", "123"),
    ("nth_paragraph_first_word", {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "b"}, 'a\n\n"B, c', "b\n\na"),
    ("number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb", "a\n***\n***\nb"),
    ("number_sentences", {"relation": "less than", "num_sentences": 2}, "Dr. Lee paid 1.5.", "Go! Now"),
    ("number_words", {"relation": "at least", "num_words": 3}, "a b c", "a b"),
    ("no_comma", {}, "a b", "a, b"),
    ("end_checker", {"end_phrase": "Bye."}, '"So bye."', "Bye. Now"),
    ("quotation", {}, '"a"', '"a" b'),
]
KIND_NAMED = {kind.partition(":")[2]: kind for kind in KINDS}


@pytest.mark.parametrize(("name", "arguments", "right", "wrong"), INSTRUCTIONS)
def test_each_kind_of_instruction(name, arguments, right, wrong):
    assert [follows(KIND_NAMED[name], arguments, said) for said in (right, wrong)] == [True, False]


def test_instructions_as_tables_store_them():
    kinds = ["punctuation:no_comma", "length_constraints:number_words"]
    arguments = [{"relation": None, "num_words": None}, {"relation": "at least", "num_words": 2.0}]
    parquet = pd.read_parquet(
        io.BytesIO(pd.DataFrame([{"instruction_id_list": kinds, "kwargs": arguments}]).to_parquet())
    )
    csv = pd.read_csv(io.StringIO(parquet.to_csv()))
    tulu = {"ground_truth": str([{"instruction_id": kinds, "kwargs": [None, arguments[1]]}])}
    for columns in (parquet.iloc[0].to_dict(), csv.iloc[0].to_dict(), tulu):
        results = [check("instructions", said, **columns).correct for said in ("<think>,</think>a b", "a, b", "a", "")]
        assert results == [True, False, False, False]
    assert "needs relation" in check("instructions", "a,", instruction_id_list=kinds).reason
    assert check("instructions", "a", instruction_id_list=["count:emoji"]).correct is None
