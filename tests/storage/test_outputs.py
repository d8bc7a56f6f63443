"""Locking and resuming outputs."""

import os
from pathlib import Path

import pyarrow as pa
import pytest

from nla_jax.errors import InputError
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.locks import lock_output
from nla_jax.storage.result_log import open_result_log
from nla_jax.storage.resume import check_same_settings, check_unused_directory

ROW_INDICES = ChunkedMap("rows", 4, 2, lambda chunk: pa.table({"row": range(4)[chunk]}))


def test_run_resumable_rejects_second_writer(tmp_path):
    output = tmp_path / "rows.jsonl"
    with ROW_INDICES.run_resumable(output, "key", None) as tables:
        with (
            pytest.raises(InputError, match=f"{output} is in use by another command"),
            ROW_INDICES.run_resumable(output, "key", None),
        ):
            pytest.fail("the second writer acquired the lock")
        assert pa.concat_tables(tables)["row"].to_pylist() == [0, 1, 2, 3]
    assert not list(tmp_path.iterdir())


def test_lock_output_rejects_second_writer_through_link(tmp_path):
    (tmp_path / "link").symlink_to("rows")
    with (
        lock_output(tmp_path / "rows"),
        pytest.raises(InputError, match="in use"),
        lock_output(tmp_path / "link"),
    ):
        pytest.fail("the second writer acquired the lock")


def test_lock_output_deletes_only_its_own_temporary_files(tmp_path):
    unrelated_names = {".rows.swp", ".rows.csv.0123456789ab.partial", "rows.partial"}
    for name in {".rows.0123456789ab.partial", ".rows.partial"} | unrelated_names:
        (tmp_path / name).touch()
    with lock_output(tmp_path / "rows"):
        pass
    assert {path.name for path in tmp_path.iterdir()} == unrelated_names


def test_result_log_writes_fifo_once(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with open_result_log(fifo, ["row"]) as log:
            log.add([{"row": 1, "key": "b"}])
            log.add([{"row": 0, "key": "a"}])
        assert reader.read() == b'{"row": 0, "key": "a"}\n{"row": 1, "key": "b"}\n'


def test_result_log_drops_truncated_last_line(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"row": 0, "key": "a"}\n{"row": 1, "k')
    with open_result_log(path, ["row"]) as log:
        assert log.rows == [{"row": 0, "key": "a"}]


def test_check_same_settings_names_first_difference():
    recorded = {"mesh": {"data": 1}, "av": {"rank": 4, "length": 8}, "rl": {"steps": 3}}
    requested = {"mesh": {"data": 2}, "av": {"rank": 4, "length": 9}, "rl": {"steps": 4}}
    with pytest.raises(InputError, match=r"run was started with rl\.steps=3, not 4;"):
        check_same_settings(Path("run"), recorded, requested, ["mesh", "av.length"])


def test_check_unused_directory_allows_only_hidden_and_listed_entries(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "cache").mkdir()
    check_unused_directory(tmp_path, "study", ["cache"])
    with pytest.raises(InputError, match="is not empty and is not a run"):
        check_unused_directory(tmp_path, "run")
