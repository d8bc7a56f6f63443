import pytest

from nla_jax.checkpoints.base_model import is_same_model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unsloth/qwen3-8b", True),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/abc", True),
        ("Qwen/Qwen3-8B-Base", False),
        ("/models/mine", None),
    ],
)
def test_is_same_model_compares_names(name, expected):
    assert is_same_model("Qwen/Qwen3-8B", name) is expected
