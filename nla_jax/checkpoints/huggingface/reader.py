"""Load safetensors files with per-block PyTorch names as stacked, sharded parameters."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from nla_jax.checkpoints.lazy_weights import LazyWeights, ParamSpecs
from nla_jax.errors import InputError, wrap_errors
from nla_jax.models.params import Params, is_stacked
from nla_jax.progress import make_progress_bar
from nla_jax.runtime.platform import JitFunction

# Hugging Face models and wrappers, PEFT adapters and EasyNLA's AR differ only in these prefixes.
_PREFIX = r"(?:(?:base_model|backbone|language_model|model)\.)*"
_BLOCK_KEY = re.compile(_PREFIX + r"layers\.(\d+)\.(?:self_attn\.|mlp\.)?(\w+)\.(\w+)(?:\..+)?")
_TOP_LEVEL_KEY = re.compile(_PREFIX + r"(\w+)\.weight")
_IGNORED_KEY = re.compile(r"vision_tower|multi_modal_projector|rotary_emb")
_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
NUM_READ_THREADS = 4
VALUES_PER_READ = 2**22
VALUES_PER_TRANSFER = 2**25

TensorId = tuple[str, int | None]  # A parameter name, and a block index if it is stacked.


@dataclass(frozen=True)
class _StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    byte_offset: int

    def map_memory(self) -> np.ndarray:
        """Map the tensor. Pages that were read stay resident until the array is freed."""
        with wrap_errors(self.path, OSError, ValueError):
            return np.memmap(self.path, self.dtype, "r", self.byte_offset, self.shape)

    def split_rows(self, num_rows: int) -> list[slice]:
        """Divide `num_rows` rows into chunks of about `VALUES_PER_READ` values."""
        chunk_size = max(1, VALUES_PER_READ // math.prod(self.shape[1:]))
        return [slice(start, start + chunk_size) for start in range(0, num_rows, chunk_size)]

    def copy_rows(self, destination: np.ndarray, index: tuple[slice, ...], rows: slice) -> None:
        """Copy `rows` of the shard at `index`. NumPy releases the GIL, so threads overlap."""
        destination[rows] = self.map_memory()[index][rows]


class TensorFiles:
    """The language model's tensors in a set of files. The constructor reads only their headers.

    Args:
        paths: The safetensors files.
        source: The file or directory that errors name.
    """

    def __init__(self, paths: Iterable[Path], source: Path) -> None:
        self.source = source
        self._tensors: dict[TensorId, _StoredTensor] = {}
        for path in paths:
            for tensor in _read_header(path):
                tensor_id = _parse_key(tensor.key, path)
                if tensor_id in self._tensors:
                    raise InputError(f"{path}: the tensor {tensor.key} is a duplicate")
                self._tensors[tensor_id] = tensor

    def has_tensor(self, name: str) -> bool:
        """Return whether the files contain the unstacked parameter `name`."""
        return (name, None) in self._tensors

    def are_tensors_equal(self, first_name: str, second_name: str) -> bool:
        """Return whether two unstacked parameters have the same shape and values."""
        first = self._tensors[first_name, None]
        second = self._tensors[second_name, None]
        dtype = first.dtype if first.dtype == second.dtype else np.dtype(np.float32)

        def read_bytes(tensor: _StoredTensor, rows: slice) -> bytes:
            return tensor.map_memory()[rows].astype(dtype, copy=False).tobytes()

        return first.shape == second.shape and all(
            read_bytes(first, rows) == read_bytes(second, rows)
            for rows in first.split_rows(first.shape[0])
        )

    def select_weights(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        ignored_names: Collection[str] = (),
        zero_filled: Collection[TensorId] = (),
    ) -> LazyWeights:
        """Check that the files contain exactly the given parameters.

        Args:
            shapes: The shape of each parameter, including the block axis if it is stacked.
            ignored_names: Other parameters that the files may contain.
            zero_filled: Blocks of stacked parameters that must be absent, and load as zeros.

        Returns:
            The parameters, not yet loaded.

        Raises:
            InputError: A tensor is missing, is unexpected, or has the wrong shape.
        """
        specs = {}
        expected_ids = set()
        for name, shape in shapes.items():
            tensor_ids = [id_ for id_ in _list_tensor_ids(name, shape) if id_ not in zero_filled]
            for tensor_id in tensor_ids:
                self._check_tensor(tensor_id, shape[1:] if is_stacked(name) else shape)
            dtype = jnp.result_type(*{self._tensors[id_].dtype for id_ in tensor_ids})
            specs[name] = jax.ShapeDtypeStruct(shape, dtype)
            expected_ids.update(tensor_ids)
        for tensor_id, tensor in self._tensors.items():
            if tensor_id not in expected_ids and tensor_id[0] not in ignored_names:
                raise InputError(f"{self.source}: the tensor {tensor.key} is unexpected")
        return LazyWeights(specs, self.load)

    def load(self, specs: ParamSpecs) -> Params:
        """Read each device's shard of each parameter, and cast it to the requested dtype."""
        params = {}
        num_values = sum(spec.size for spec in specs.values())
        with make_progress_bar("load weights", num_values, delay=3, unit_scale=True) as progress:
            for name, spec in specs.items():
                params[name] = self._load_param(_list_tensor_ids(name, spec.shape), spec)
                progress.update(spec.size)
        return params

    def compute_fingerprint(self) -> str:
        """Hash the first row of each tensor, which is fast and detects any fine-tuning."""
        hasher = hashlib.sha256()
        # A tied model may or may not store `lm_head`.
        for tensor_id in sorted(self._tensors.keys() - {("lm_head", None)}, key=str):
            tensor = self._tensors[tensor_id]
            first_row = tensor.map_memory()[:1].astype(jnp.bfloat16)
            hasher.update(f"{tensor_id}{tensor.shape}".encode() + first_row.tobytes())
        return hasher.hexdigest()[:32]

    def _check_tensor(self, tensor_id: TensorId, shape: tuple[int, ...]) -> None:
        if tensor_id not in self._tensors:
            name, block = tensor_id
            location = "" if block is None else f" of block {block}"
            raise InputError(f"{self.source}: the tensor {name}{location} is missing")
        tensor = self._tensors[tensor_id]
        if tensor.shape != shape:
            raise InputError(
                f"{self.source}: the tensor {tensor.key} has shape {tensor.shape}, expected {shape}"
            )

    def _load_param(self, tensor_ids: list[TensorId], spec: jax.ShapeDtypeStruct) -> jax.Array:
        """Fill a large stack on its devices, a few blocks at a time, to bound host memory."""
        num_blocks = len(tensor_ids)
        chunk_size = max(1, VALUES_PER_TRANSFER * num_blocks // spec.size)
        if chunk_size >= num_blocks:
            return self._transfer_tensors(tensor_ids, spec.shape, spec)
        stack = jnp.zeros(spec.shape, spec.dtype, device=spec.sharding)
        for offset in range(0, num_blocks, chunk_size):
            start = min(offset, num_blocks - chunk_size)  # Equal chunks compile only once.
            chunk_ids = tensor_ids[start : start + chunk_size]
            chunk = self._transfer_tensors(chunk_ids, (chunk_size, *spec.shape[1:]), spec)
            stack = _insert_blocks(stack, chunk, start).block_until_ready()
        return stack

    def _transfer_tensors(
        self, tensor_ids: list[TensorId], shape: tuple[int, ...], spec: jax.ShapeDtypeStruct
    ) -> jax.Array:
        has_block_axis = tensor_ids[0][1] is not None

        def read_shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            shard = np.zeros(spec.sharding.shard_shape(shape), spec.dtype)
            destinations = shard if has_block_axis else [shard]
            tensor_index = index[1:] if has_block_axis else index
            with ThreadPoolExecutor(NUM_READ_THREADS) as executor:
                futures = [
                    executor.submit(tensor.copy_rows, destination, tensor_index, rows)
                    for tensor_id, destination in zip(tensor_ids, destinations, strict=True)
                    if (tensor := self._tensors.get(tensor_id))
                    for rows in tensor.split_rows(len(destination))
                ]
            for future in futures:
                future.result()
            return shard

        return jax.make_array_from_callback(shape, spec.sharding, read_shard)


@partial(JitFunction, donate_argnums=0)
def _insert_blocks(stack: jax.Array, blocks: jax.Array, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, blocks, start, axis=0)


def _read_header(path: Path) -> list[_StoredTensor]:
    # safetensors validates the header against the file, but does not expose byte offsets.
    with (
        wrap_errors(f"{path} is corrupt", OSError, SafetensorError),
        safe_open(path, "numpy") as validated_file,
        path.open("rb") as file,
    ):
        keys = list(filterfalse(_IGNORED_KEY.search, validated_file.keys()))
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    tensors = []
    for key in keys:
        entry = header[key]
        if entry["dtype"] not in _DTYPES:
            raise InputError(
                f"{path}: the tensor {key} has dtype {entry['dtype']}; "
                "quantized weights are not supported"
            )
        dtype = np.dtype(_DTYPES[entry["dtype"]])
        byte_offset = data_offset + entry["data_offsets"][0]
        tensors.append(_StoredTensor(path, key, tuple(entry["shape"]), dtype, byte_offset))
    return tensors


def _list_tensor_ids(name: str, shape: tuple[int, ...]) -> list[TensorId]:
    return [(name, block) for block in range(shape[0])] if is_stacked(name) else [(name, None)]


def _parse_key(key: str, path: Path) -> TensorId:
    if match := _BLOCK_KEY.fullmatch(key):
        return f"{match[2]}.{match[3].lower()}", int(match[1])
    if key == "weight":  # A module that is saved alone takes its file's name.
        return path.stem, None
    match = _TOP_LEVEL_KEY.fullmatch(key)
    return match[1] if match else key, None
