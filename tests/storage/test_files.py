import errno
import os
import stat
from pathlib import Path

import pytest

from nla_jax.errors import InputError
from nla_jax.storage.files import (
    atomic_write,
    check_new_directory,
    check_output,
    remove_path,
    write_text,
)


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_atomic_write_allows_concurrent_writers(tmp_path):
    with atomic_write(tmp_path / "entry") as outer_path:
        outer_path.write_text("outer")
        write_text(tmp_path / "entry", "inner")
        assert (tmp_path / "entry").read_text() == "inner"
    assert read_directory(tmp_path) == {"entry": "outer"}


def test_atomic_write_reports_full_disk_and_keeps_old_file(tmp_path):
    path = tmp_path / "rows"
    path.write_text("old")
    with (
        pytest.raises(InputError, match=f"cannot write {path}: .*No space left"),
        atomic_write(path) as temporary_path,
    ):
        temporary_path.write_text("truncated")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert read_directory(tmp_path) == {"rows": "old"}


def test_atomic_write_keeps_file_mode(tmp_path):
    (tmp_path / "rows").touch(mode=0o600)
    write_text(tmp_path / "rows", "new")
    assert stat.S_IMODE((tmp_path / "rows").stat().st_mode) == 0o600


def test_atomic_write_follows_symbolic_link(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("target")
    for text in ("created", "replaced"):
        write_text(link, text)
        assert link.is_symlink() and (tmp_path / "target").read_text() == text


def test_atomic_write_writes_through_fifo(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_output(fifo)
        write_text(fifo, "rows")
        assert reader.read() == b"rows"
    assert fifo.is_fifo()


def test_atomic_write_continues_at_offset_of_open_descriptor(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"before ")
        write_text(Path(f"/dev/fd/{log.fileno()}"), "rows")
        log.write(b" after")
    assert read_directory(tmp_path) == {"log": "before rows after"}


@pytest.fixture
def corpus_directory(tmp_path, monkeypatch):
    """`corpus/`, with a file, a link to a file elsewhere, and three other names for its content."""
    monkeypatch.chdir(tmp_path)
    Path("corpus").mkdir()
    Path("corpus/texts.jsonl").touch()
    Path("blob").touch()
    Path("corpus/linked.jsonl").symlink_to("../blob")
    Path("directory_link").symlink_to("corpus")
    Path("symbolic_link").symlink_to("corpus/texts.jsonl")
    Path("hard_link").hardlink_to("corpus/texts.jsonl")
    return Path("corpus")


@pytest.mark.parametrize(
    ("output", "input_path"),
    [
        ("corpus/texts.jsonl", "corpus/texts.jsonl"),
        ("symbolic_link", "corpus/texts.jsonl"),
        ("corpus/texts.jsonl", "symbolic_link"),
        ("hard_link", "corpus/texts.jsonl"),
        ("corpus/new/rows.parquet", "corpus"),
        ("directory_link/rows.parquet", "corpus"),
        ("corpus/rows.parquet", "directory_link"),
        ("blob", "corpus"),
    ],
)
def test_check_output_rejects_inputs(corpus_directory, output, input_path):
    with pytest.raises(InputError, match="is an input of this command"):
        check_output(Path(output), [None, "owner/name", input_path])
    assert not (corpus_directory / "new").exists()


def test_check_output_accepts_sibling_of_input(corpus_directory):
    check_output(Path("corpus-vectors/rows.parquet"), [corpus_directory])
    assert Path("corpus-vectors").is_dir()


@pytest.mark.parametrize(
    "function", [check_output, check_new_directory, lambda path: write_text(path, "")]
)
def test_url_is_not_written_as_local_path(tmp_path, monkeypatch, function):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="cannot write gs://bucket/rows: an output must be"):
        function(Path("gs://bucket/rows"))
    assert not list(tmp_path.iterdir())


def test_remove_path_keeps_link_target(corpus_directory):
    remove_path(Path("directory_link"))
    assert not Path("directory_link").exists() and (corpus_directory / "texts.jsonl").exists()
