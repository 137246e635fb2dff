import pytest

from ruleengine import ChiClassifier, InputError, fit_in_parts

HEADER = """@relation r
@attribute\tsize\treal % in {cm}
@attribute town {'New York', '?', 'a}%b', O'Hare} % not {these}
@attribute kind\t{a\tb}
@data
"""


@pytest.mark.parametrize(
    ("line", "expected_row", "expected_weight"),
    [
        ("1\t'New York'\ta", (1, "New York", "a"), 1),
        ("1\tNew York\t\ta % a, b", (1, "New York", "a"), 1),
        ("1,\tNew York\t, a", (1, "New York", "a"), 1),
        ("1  'New York' a", (1, "New York", "a"), 1),
        ("1,'?',a", (1, "?", "a"), 1),
        ("?, ? ,a", (None, None, "a"), 1),
        ("1,'a}%b',a % {3}", (1, "a}%b", "a"), 1),
        ("1,O'Hare,a,{5} % it's", (1, "O'Hare", "a"), 5),
        ("1\t?\ta\t{ 0.5 }", (1, None, "a"), 0.5),
        ("{0 1, 1 '?'} % a }", (1, "?", "a"), 1),
        ("{0 1, 1 ?}, {2}", (1, None, "a"), 2),
        ("{0\t1\t2\tb}{2}", (1, "New York", "b"), 2),
        ("{}", (0, "New York", "a"), 1),
    ],
)
def test_row_is_parsed(save_file, read_data, line, expected_row, expected_weight):
    data = read_data(save_file("a.arff", f"{HEADER}{line}\n2,'New York',b\n"))
    assert (*data.features.row(0), data.classes[0]) == expected_row
    assert data.weights.tolist() == [expected_weight, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,?,a,{-1}", "weight must be"), ("1,?,a,{x}", "'x' is not"), ("1\ta", "2 cells where 3")],
)
def test_invalid_row_is_rejected(save_file, read_data, line, message):
    with pytest.raises(InputError, match=f"line 6.*{message}"):
        read_data(save_file("a.arff", HEADER + line))


def test_quoted_question_mark_is_learned_as_category(save_file, read_data):
    data = read_data(
        save_file("a.arff", HEADER + "1,'?',a\n1,?,b\n1,O'Hare,b\n2,?,b\n3,?,b\n" * 20)
    )
    model = ChiClassifier().fit(data.features, data.classes)
    assert list(model.predict(data.features)) == data.classes.to_list()


def test_instance_weights_apply_in_mapreduce(save_file):
    path = save_file("a.arff", HEADER + "1,O'Hare,a,{9}\n1,O'Hare,b\n1,O'Hare,b\n2,'?',b\n" * 10)
    model = fit_in_parts(ChiClassifier(), path, "kind", maps=2)
    assert list(model.predict([{"size": 1, "town": "O'Hare"}])) == ["a"]
