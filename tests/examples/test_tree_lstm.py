import pytest
import tree_lstm


def test_it_learns(example_here, figure):
    printed = example_here("tree_lstm", "--steps", 150, "--depth", 2, "--show", "[max 3 9 1]")
    assert figure(printed, "held-out accuracy") > 0.45 > 0.2 > figure(printed, "commonest answer")
    assert "answer to --show: 9 (true: 9)" in printed


def test_the_operations():
    values = {"[SM 8 [MED 1 5 9] [MAX 3 4]]": 7, "[MED 2 9 0 5]": 3, "[MIN 4]": 4, " 6": 6}
    assert {text: tree_lstm.evaluate(tree_lstm.parse(text)) for text in values} == values


@pytest.mark.parametrize("text", ["", "[MAX 1", "[MAX]", "[SUM 1 2]", "[MAX 12]", "[MAX 1] 2", "²"])
def test_a_wrong_expression_is_refused(example_here, capsys, text):
    with pytest.raises(SystemExit):
        example_here("tree_lstm", "--show", text)
    assert "argument --show" in capsys.readouterr().err
