import json

import numpy as np
import pandas as pd
import pytest

from rmkit.data.layouts.labels import LabelReader
from rmkit.data.reader import Source
from rmkit.errors import InputError
from rmkit.evaluation.leaderboard.board import leaderboard
from rmkit.evaluation.leaderboard.evaluate import Standings
from rmkit.evaluation.leaderboard.reading import read_battles, read_texts

NAN = float("nan")


@pytest.fixture
def read(tmp_path):
    def read(rows, columns=None, labels=None, skip=False, **options):
        path = tmp_path / "battles.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_battles(Source(path, columns=columns or {}, labels=labels or {}, skip_bad_rows=skip), **options)[0]

    return read


def won(*winners, a="p", b="q", **columns):
    return [{"model_a": a, "model_b": b, "winner": winner, **columns} for winner in winners]


def codes(battles):
    return {finding.code for finding in Standings.of(battles, None).result(None).findings}


def test_a_model_in_two_spellings_is_named(read):
    assert "model-names-alike" in codes(read(won("tie", a="GPT 4") + won("tie", a="gpt\xa04")))
    assert "model-names-alike" not in codes(read(won("tie", a="gpt 4.1") + won("tie", a="gpt 41")))


def test_names_keep_their_own_metrics_and_spelling(read):
    battles = read(won("model_a", "model_b", "model_b", a="o3", b="o3_low") + won("tie", a="'+dpo", b="o3_low"))
    assert battles.models == ("o3", "+dpo", "o3_low")
    metrics = Standings.of(battles, None).result(None).metrics
    assert isinstance(metrics["rating/o3"], float)  # an interval would be stored as rating/o3_low
    assert metrics["rating/o3_low"].value > metrics["rating/o3"]


def test_small_weights_are_shares_and_people_do_not_use_them(read):
    rows = won("model_a", weight=3e-4, people="tie") + won("model_b", weight=1e-4, people="tie")
    assert Standings.of(read(rows), None).board.ratings[0].rating.value == pytest.approx(1000 + 200 * np.log10(3))
    assert "unused-field" in codes(read(rows, human_column="people"))


def test_one_sided_battles_give_a_win_rate_and_a_true_reason(read):
    lengths = {"length_a": 5, "length_b": 6}
    chain = read(won("model_a", **lengths) + won("model_a", a="q", b="r", **lengths))
    best, middle, worst = leaderboard(chain, baseline="q").ratings
    assert (best.win_rate.value, middle.unrated, worst.win_rate.value) == (1, "one-sided", 0)


def test_equal_answers_are_no_labels_that_the_judge_agrees_with(read):
    same = won(*["tie"] * 8, response_a="x", response_b="x", people="tie")
    differ = {"response_a": "x", "response_b": "y"}
    rows = same + won("model_a", people="model_b", **differ) + won("model_b", people="model_a", **differ)
    board = leaderboard(read(rows, human_column="people"), by_people=True)
    assert (board.judge_worth.labels, board.judge_worth.agreement, board.ratings[0].n) == (2, 0, 2)


def test_every_kind_of_verdict_is_counted(read):
    battles = read(won("model_a", "Model B", "tie", "tie (bothbad)", None, "error", "q", "B>>A") + won("tie", b="p"))
    np.testing.assert_equal(battles.outcome, [1, 0, 0.5, 0.5, NAN, NAN, 0, 0, 0.5])
    assert battles.wins().tolist() == [[0, 2], [6, 0]]
    expected = {"battles": 6, "prompts": 6, "ties": 2, "both_bad": 1, "no_verdict": 2, "against_itself": 1}
    assert expected.items() <= battles.counts().items()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx", "a.json"])
def test_every_format_gives_the_same_battles(read, tmp_path, name):
    conversation = [{"role": "user", "content": "# a long question"}, {"role": "assistant", "content": "**b**"}]
    metadata = {"header_count_a": {"h1": 1, "h2": 2}, "header_count_b": {"h1": 0, "h2": 0}}
    rows = won("model_a", "tie", conversation_a=conversation, conversation_b=conversation, conv_metadata=metadata)
    rows = [rows[0] | {"question_id": 7, "people": None}, rows[1] | {"question_id": 7, "people": "model_b"}]
    frame = pd.DataFrame(rows)
    path = tmp_path / name
    if name == "a.json":
        frame.to_json(path, orient="records", indent=2)
    else:
        {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](path)
    for battles in (read(rows, human_column="people"), read_battles(Source(path), human_column="people")[0]):
        np.testing.assert_equal([battles.outcome, battles.human, battles.prompt], [[1, 0.5], [NAN, 0], [0, 0]])
        assert battles.style[0].tolist() == [[5, 3, 0, 1], [5, 0, 0, 1]]


def test_arena_hard_swaps_the_sides_in_its_second_game(read):
    scores = [("B>>A", "A>B"), ("A>B", "A=B"), ("B>A", None)]
    rows = [
        {"uid": uid, "model": "m", "baseline": "base", "games": [{"score": score} for score in pair]}
        for uid, pair in enumerate(scores)
    ]
    battles = read(rows)
    assert (battles.models, battles.baseline) == (("m", "base"), "base")
    assert battles.wins().tolist() == [[0, 4.5], [1.5, 0]]
    assert battles.prompt.tolist() == battles.row.tolist() == [0, 0, 1, 1, 2, 2]


def test_alpaca_eval_prefers_its_second_generator_at_two(read):
    row = {"instruction": "i", "generator_1": "base", "generator_2": "m", "output_1": "long text", "output_2": "a"}
    battles = read([row | {"preference": preference} for preference in (2, 1, 1.75, 0, -1, None)])
    assert (battles.models, battles.baseline) == (("m", "base"), "base")
    np.testing.assert_equal(battles.outcome, [1, 0, 0.75, 0.5, NAN, NAN])
    assert battles.style[0, :, 0].tolist() == [1, 9]


def test_other_columns(read):
    evalica = read([{"left": "p", "right": "q", "winner": "right", "weight": 2, "topic": "x"}], slice_by=["topic"])
    assert [(value, part.wins()[1, 0]) for value, part in evalica.sliced("topic")] == [("x", 2)]
    flags = {"model_a": "p", "model_b": "q", "winner_model_a": 0, "winner_model_b": 0, "winner_tie": 1}
    assert read([flags]).outcome.tolist() == [0.5]
    assert read(won("model_a", judge="model_b"), {"winner": "judge"}).outcome.tolist() == [0]
    assert read(won(1, 0), labels={"1": "a", "0": "b"}).outcome.tolist() == [1, 0]
    against = read([{"model": "m", "preference": 0.25, "length": 3, "baseline_length": 4}], baseline="old")
    assert (against.baseline, against.style[0, :, 0].tolist()) == ("old", [3, 4])


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        (won("tie", 1), {}, "line 2: the verdict 1 could mean either"),
        (won("r"), {}, "names neither model"),
        (won("tie", a=""), {}, "model_a is missing"),
        (won("tie", length_a=-1, length_b=1), {}, "cannot be negative"),
        (won("tie", length_a="682", length_b="2.229"), {}, "a point between thousands"),
        (won("tie"), {"winner": "winer"}, "Did you mean 'winner'"),
        (won("tie"), {"chosen": "winner"}, "no role 'chosen'"),
        (won("A", "B", a="B", b="A"), {}, "--labels A=name,B=name.*--labels A=a,B=b"),
        (won("a", a="B", b="A"), {}, "may be a model's name"),
        (won("A", "C", a="C", b="A") + won("A", a="B", b="C"), {}, "may be a model's name"),
        (won("A", "B", "model_a", a="B", b="A"), {}, "may be a model's name"),
        (won(1, 2, a="2", b="1"), {}, "--labels 1=a,2=b"),
        (won("draw", "p", b="draw"), {}, "--labels draw=tie"),
        ([{"model_a": "p", "model_b": "q", "gpt4": "tie"}], {}, "--columns winner=COLUMN"),
        ([{"model_a": "p", "model_b": "q", "preference": 0.2}], {}, "could be for either model"),
        ([{"model": "p", "preference": 1.5}], {}, "from 1 to 2"),
        ([{"generator_1": "p", "generator_2": "q", "preference": 0.5}], {}, "from 1 to 2"),
        ([{"chosen": "p", "rejected": "q"}], {}, "a battle needs model_a"),
        ([], {}, "no usable rows|empty"),
    ],
)
def test_what_is_unclear_is_refused(read, rows, columns, message):
    with pytest.raises(InputError, match=message):
        read(rows, columns)


@pytest.mark.parametrize(
    ("rows", "labels", "outcomes"),
    [
        (won("A", "B", "tie", a="A", b="B"), {}, [1, 0, 0.5]),
        (won("A", "tie", a="B", b="A") + won("A", a="B", b="C"), {}, [1, 0.5, 1]),
        (won("A", "B", a="C", b="A"), {}, [1, 0]),
        (won("A", "tie", "C", a="C", b="A"), {}, [0, 0.5, 1]),
        (won("A", "B", a="B", b="A"), {"A": "a", "B": "b"}, [1, 0]),
        (won("A", "B", a="B", b="A"), {"a": "name", "b": "name"}, [0, 1]),
        (won(1, a="2", b="1") + won(3, a="3", b="1"), {}, [0, 1]),
    ],
)
def test_a_verdict_that_is_also_a_name_is_settled_by_the_file_or_by_labels(read, rows, labels, outcomes):
    assert read(rows, labels=labels).outcome.tolist() == outcomes


def test_only_battles_take_names_from_labels(run):
    labels = {"A": "name", "B": "name"}
    board = run("leaderboard", data=won("A", "A", "B", a="B", b="A"), labels=labels)
    assert board.metrics["rating/A"] > board.metrics["rating/B"]
    with pytest.raises(InputError, match="for a leaderboard's battles"):
        LabelReader(labels, list, "pairs.csv")


def test_one_column_does_not_settle_another(read):
    with pytest.raises(InputError, match="human label 'A'"):
        read(won("C", a="C", b="A", people="A"), human_column="people")


def test_a_skipped_row_leaves_no_trace(read):
    battles = read(won("tie", "tie") + won("what", a="r") + won("tie", "tie"), skip=True)
    assert (battles.models, battles.row.tolist()) == (("p", "q"), [0, 1, 3, 4])


def test_battles_whose_conversations_open_alike_share_a_prompt(read):
    def said(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    rows = [
        won("tie (inconsistent)", conversation_a=said(question, answer), conversation_b=said(question, "b"))[0]
        for question, answer in ("xa", "ya", "xc")
    ]
    assert read(rows).prompt.tolist() == [0, 1, 0]
    assert read(won("tie", "tie", response_a="same", response_b="b")).prompt.tolist() == [0, 1]


def test_alpaca_evals_results_folder_and_its_judges(read, tmp_path):
    folder = tmp_path / "results" / "m"
    row = {"instruction": "i", "generator_1": "base", "generator_2": "m", "preference": 1.5}
    for judge in ("kind", "harsh"):
        (folder / judge).mkdir(parents=True)
        (folder / judge / "annotations.json").write_text(json.dumps([row | {"annotator": judge}]))
    (folder / "model_outputs.json").write_text(json.dumps([{"instruction": "i", "output": "o", "generator": "m"}]))

    assert "several-judges" in codes(read_battles(Source(folder.parent))[0])
    assert "several-judges" not in codes(read_battles(Source(folder / "kind"))[0])
    assert "several-judges" not in codes(read(won("tie", judge="voter 1") + won("tie", judge="voter 2")))


def test_lists_of_turns_are_shown_as_the_conversation_went(read, tmp_path):
    battles = read(won("tie", prompt='["q1", "q2"]', response_a='["a1", "a2"]', response_b='["b1", null]'))
    (texts,) = read_texts(Source(tmp_path / "battles.jsonl"), battles, None)
    assert [[turn["content"] for turn in text] for text in texts] == [["q1"], ["a1", "q2", "a2"], ["b1", "q2", ""]]
