import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub._snapshot_download import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils import filter_repo_objects

from nla_jax import InputError
from nla_jax.storage.hub import locate_directory

FILE_SIZE = 2**30
REQUIRED_FILES = {"nla_meta.yaml", "a/b/x.safetensors"}
OTHER_FILES = {"a/b/c/x.safetensors", "x.safetensors", "x.py", "a/b/x.bin"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty hub cache, in offline mode."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def mock_download(monkeypatch, cache, free_bytes):
    def download_snapshot(repo_id, dry_run=False, **patterns):
        assert repo_id == "owner/name"
        names = list(filter_repo_objects(REQUIRED_FILES | OTHER_FILES, **patterns))
        if dry_run:
            return [SimpleNamespace(file_size=FILE_SIZE, will_download=True) for _ in names]
        for name in names:
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).touch()
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))


def test_locate_directory_downloads_only_weights_of_subdirectory(cache, monkeypatch):
    mock_download(monkeypatch, cache, free_bytes=2 * FILE_SIZE)
    assert locate_directory("owner/name/a/b") == cache / "a/b"
    assert {str(path.relative_to(cache)) for path in cache.rglob("*.*")} == REQUIRED_FILES


def test_locate_directory_checks_disk_space_before_download(cache, monkeypatch):
    mock_download(monkeypatch, cache, free_bytes=FILE_SIZE)
    with pytest.raises(InputError, match=r"requires 2\.0 GiB.* 1\.0 GiB free; set HF_HOME"):
        locate_directory("owner/name/a/b")
    assert not list(cache.iterdir())


@pytest.mark.parametrize("weights", [False, True])
def test_locate_directory_accepts_partial_snapshot_offline(cache, weights):
    commit = "a" * 40
    repository = cache / "models--owner--name"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    entry = TreeCacheEntry(size=0, blob_id=commit)
    write_tree_cache(repository, commit, {"config.json": entry, "original/params.json": entry})
    assert locate_directory("owner/name", weights) == snapshot
