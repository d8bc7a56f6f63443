"""TensorBoard event files, written and read without TensorFlow.

The summary writers of tensorboard and tensorboardX write from a background thread. This module
calls tensorboard's `RecordWriter` directly, so that a full disk raises in the training step and a
killed run has logged every step that it checkpointed.
"""

import html
import io
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from nla_jax.storage.files import wrap_write_errors
from nla_jax.storage.paths import copy_to_local_directory, is_bucket_path

UPLOAD_INTERVAL_SECONDS = 60


class EventLog:
    """The event file of one training stage.

    Args:
        directory: The local or `gs://` log directory.
        stage: The name of the subdirectory, and the prefix of every tag.
        purge_step: TensorBoard discards what earlier attempts logged from this step on.
    """

    def __init__(self, directory: Path, stage: str, purge_step: int) -> None:
        self.stage = stage
        self._path = directory / stage / f"events.out.tfevents.{time.time_ns()}"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # A bucket object cannot be appended to, so the whole buffer is uploaded periodically.
        self._file = (
            io.BytesIO() if is_bucket_path(directory) else self._path.open("wb", buffering=0)
        )
        self._last_upload_time = time.monotonic()
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float | str]) -> None:
        """Log scalars and texts at `step`."""
        values = [_make_value(f"{self.stage}/{name}", value) for name, value in metrics.items()]
        self._write_event(step=step, summary=Summary(value=values))
        if time.monotonic() - self._last_upload_time > UPLOAD_INTERVAL_SECONDS:
            self._upload_buffer()

    def close(self) -> None:
        self._upload_buffer()
        self._file.close()

    def _write_event(self, **fields: object) -> None:
        event = Event(wall_time=time.time(), **fields)
        with wrap_write_errors(self._path):
            RecordWriter(self._file).write(event.SerializeToString())

    def _upload_buffer(self) -> None:
        if isinstance(self._file, io.BytesIO):
            with wrap_write_errors(self._path):
                self._path.write_bytes(self._file.getvalue())
        self._last_upload_time = time.monotonic()


def read_scalars(directory: Path, stage: str, name: str) -> dict[int, float]:
    """Read one metric of a training stage.

    Args:
        directory: The log directory.
        stage: The stage's name.
        name: The metric's name, without the stage prefix.

    Returns:
        The values by step; empty if the metric was not logged.
    """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not (directory / stage).exists():
        return {}
    local_directory = copy_to_local_directory(directory / stage)
    events = EventAccumulator(str(local_directory), size_guidance={"scalars": 0}).Reload()
    tag = f"{stage}/{name}"
    if tag not in events.Tags()["scalars"]:
        return {}
    return {event.step: event.value for event in events.Scalars(tag)}


def _make_value(tag: str, value: float | str) -> Summary.Value:
    if not isinstance(value, str):
        return Summary.Value(tag=tag, simple_value=value)
    # TensorBoard renders text as Markdown, except inside a <pre> block.
    tensor = make_tensor_proto(f"<pre>{html.escape(value)}</pre>")
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=tag, tensor=tensor, metadata=metadata)
