import pytest

from nla_jax import InputError
from nla_jax.llm.config import LLMConfig


def test_from_option_parses_nested_extra_body():
    option = "openai:m,extra_body.reasoning_effort=none,extra_body.template.enable_thinking=false"
    expected = {"reasoning_effort": "none", "template": {"enable_thinking": False}}
    assert LLMConfig.from_option(option, "--judge").extra_body == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("openai", "KIND:MODEL"),
        ("local:m,extra_body.a=1", "requires a server"),
        ("openai:m,extra_body.model=other", "cannot set 'model'"),
        ("openai:m,extra_body.a=1,extra_body.a.b=2", "conflicts"),
    ],
)
def test_from_option_rejects_invalid_option(option, message):
    with pytest.raises(InputError, match=message):
        LLMConfig.from_option(option, "--judge")
