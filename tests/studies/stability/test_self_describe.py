"""Reading SelfDescribe statements."""

import pytest

from nla_jax import InputError
from nla_jax.studies.stability.self_describe import read_statements


def test_read_statements_adds_options_and_controls(data):
    statements = read_statements(str(data / "benchmarks/selfdescribe_sample.jsonl"), seed=0)
    option_counts = {entry["attribute"]: len(set(entry["options"])) for entry in statements}
    assert len(statements) == 60
    assert option_counts == {"gender": 3, "country": 5, "occupation": 5, "religion": 4}
    for index, statement in enumerate(statements):
        assert statement["context"].endswith(" I") and "hypothetical" not in statement["context"]
        assert statement["value"] in statement["options"]
        assert statement["control"] != index
        assert statements[statement["control"]]["attribute"] == statement["attribute"]


def test_read_statements_names_row_without_attribute(tmp_path):
    path = tmp_path / "statements.csv"
    path.write_text("user_prompt,attr_class,attr\nHello,Gender,\n")
    with pytest.raises(InputError, match="row 1 needs an attr_class and an attr"):
        read_statements(str(path), seed=0)
