"""Locks that exclude a second writer. A killed process does not keep its lock."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from nla_jax.errors import InputError
from nla_jax.runtime import distributed
from nla_jax.storage.files import get_temporary_file_target, remove_path, wrap_write_errors
from nla_jax.storage.paths import check_local_path, is_bucket_path, is_stream, resolve_links

HEARTBEAT_SECONDS = 10.0
DIRECTORY_LOCK_FILE = ".lock"


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Create a local or `gs://` directory and lock it for the calling process.

    Raises:
        InputError: If another process holds the lock, or the directory is not writable.
    """
    if is_bucket_path(directory):
        return _hold_lease(directory)
    check_local_path(directory)
    return _hold_file_lock(directory / DIRECTORY_LOCK_FILE, directory)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Lock an output file or new directory, and delete a killed writer's temporary files.

    This is collective; the main process holds the lock. A stream needs no lock, and a `gs://` path
    is covered by the lease on its run directory.

    Raises:
        InputError: If another command holds the lock.
    """

    def acquire_lock() -> None:
        if is_bucket_path(path) or is_stream(path):
            return
        check_local_path(path)
        target = resolve_links(path)
        stack.enter_context(_hold_file_lock(target.with_name(f".{target.name}.lock"), path))
        for sibling in target.parent.iterdir():
            if get_temporary_file_target(sibling) == target.name:
                remove_path(sibling)

    with ExitStack() as stack:
        distributed.run_on_main_process(acquire_lock)
        yield


@contextmanager
def _hold_file_lock(lock_path: Path, output: Path) -> Iterator[None]:
    with wrap_write_errors(output):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(lock_path).acquire(timeout=0)
        except filelock.Timeout:
            raise _make_in_use_error(output) from None
    with lock:
        try:
            yield
        finally:
            # Safe while the lock is held: filelock discards a lock on an unlinked file.
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def _hold_lease(directory: Path) -> Iterator[None]:
    """Emulate a lock in a bucket: the holder rewrites a file, and a contender watches it."""
    lease_path = directory / DIRECTORY_LOCK_FILE
    holder_id = uuid.uuid4().hex
    released = threading.Event()

    def read_lease() -> str | None:
        with suppress(FileNotFoundError):
            return lease_path.read_text()
        return None

    def renew_lease() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                lease_path.write_text(f"{holder_id} {time.time()}")

    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        if previous_lease := read_lease():
            time.sleep(3 * HEARTBEAT_SECONDS)
            if read_lease() not in (previous_lease, None):
                raise _make_in_use_error(directory)
        lease_path.write_text(holder_id)
        time.sleep(HEARTBEAT_SECONDS / 5)  # Of two simultaneous contenders, the later write wins.
        if read_lease() != holder_id:
            raise _make_in_use_error(directory)

    heartbeat_thread = threading.Thread(target=renew_lease, daemon=True)
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        lease_path.unlink(missing_ok=True)


def _make_in_use_error(path: Path) -> InputError:
    return InputError(f"{path} is in use by another command")
