"""Settings and trials are stored data: an output directory resumes only if they are unchanged."""

import json

import pytest

from nla_jax.storage.hashing import compute_digest
from nla_jax.studies.runner import make_study

# Computed by format version 1.
DEFAULT_SETTINGS_DIGESTS = {
    "benchmarks": "d25f1635a90aadea",
    "icl": "edc1ffb9cae12ad1",
    "ioi": "bf29e95dba052ee8",
    "redirect": "112fac50732fd475",
    "task-switch": "8b39eb6ed7afd873",
    "donor-sweep": "8c485101c48bb2a8",
    "swap": "6eb6600cf9d74fae",
    "probe": "9c27e2129e7fc651",
    "human-test": "adc41aef0ac67144",
    "warm-start": "13049ae410ef4b1d",
    "support": "953055191820d40d",
    "surgical": "a26687a667359c69",
    "cross-model": "2c224aa6c3b8a01b",
    "capacity": "c3e314f36739926c",
    "recursion": "2190dcf1b56bc7b8",
    "drift": "723a0cb4abaa0e20",
}
TRIAL_DIGESTS = {
    "icl": "95997c70e4d13aa4",
    "ioi": "b6b072971544618f",
    "redirect": "4a6fc9d5aac43427",
    "task-switch": "383f83e3a7dafc6d",
    "donor-sweep": "53b90fccb6e1fbb5",
}


@pytest.mark.parametrize("name", DEFAULT_SETTINGS_DIGESTS)
def test_study_config_keeps_stored_keys_and_defaults(name):
    settings = make_study(name, None, {}).config.model_dump(mode="json")
    assert compute_digest(json.dumps(settings, sort_keys=True)) == DEFAULT_SETTINGS_DIGESTS[name]


@pytest.mark.parametrize("name", TRIAL_DIGESTS)
def test_study_trials_keep_stored_resume_keys(name):
    assert compute_digest(make_study(name, None, {"seed": 7}).make_trials()) == TRIAL_DIGESTS[name]
