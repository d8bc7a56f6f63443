"""Import of a run's splits from dataset files, and their export for kitft and EasyNLA."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from nla_jax.data.conversion import DatasetImporter, DatasetSummary, convert_dataset
from nla_jax.data.dataset_files import DatasetFile, Templates, write_dataset
from nla_jax.data.splits import compute_split_sizes
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.storage.files import atomic_write, read_json, write_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.training.config import MeshConfig
from nla_jax.training.context import LABELLED_SPLITS, TrainingContext
from nla_jax.training.run_directory import RunDirectory

# Held-out rows come from one file, so that none is repeated. RL's is the largest and is unlabelled.
_HELDOUT_SOURCE_PRECEDENCE = ("heldout", "rl", "ar_sft", "av_sft")


@dataclass(frozen=True)
class DatasetImportPlan:
    """The rows of `data.files` that each split takes. No held-out document is trained on.

    Attributes:
        importers: The source of each split, including the held-out one.
        heldout_ids: The held-out documents.
        id_digests: A digest of the document ids in each file.
    """

    importers: Mapping[str, DatasetImporter]
    heldout_ids: frozenset[str]
    id_digests: Mapping[str, str]

    @classmethod
    def from_run(cls, run: TrainingContext) -> Self:
        """Validate every file that the run needs, and select the held-out documents."""
        data = run.config.data
        importers = {}
        for split in run.config.get_used_splits():
            if source := getattr(data.files, split):
                importers[split] = DatasetImporter(
                    DatasetFile(source), run.base_model, run.layer, data.recompute, split
                )
            elif split != "heldout":
                raise InputError(f"data.files has no {split}, which this run needs")
        if not importers:
            raise InputError("data.files has no heldout, which this run needs")
        heldout_source = next(name for name in _HELDOUT_SOURCE_PRECEDENCE if name in importers)
        heldout_ids, id_digests = distributed.run_on_main_process(
            partial(_validate_files, run, importers, heldout_source)
        )
        return cls(importers | {"heldout": importers[heldout_source]}, heldout_ids, id_digests)

    def write_splits(self, run: TrainingContext, splits: Sequence[str]) -> None:
        """Write each of `splits` into the run's data directory."""
        distributed.run_on_main_process(partial(self._record_id_digests, run))
        for split in splits:
            importer = self.importers[split]
            output = run.run_directory.get_data_path(split)
            is_selected = partial(self._is_in_split, split)
            with importer.open_tables(run.runtime, output, is_selected) as tables:
                corpus = str(importer.file.path)
                distributed.run_on_main_process(
                    partial(write_dataset, output, tables, run.base_model, run.layer, corpus=corpus)
                )

    def _is_in_split(self, split: str, document_id: str) -> bool:
        return (document_id in self.heldout_ids) == (split == "heldout")

    def _record_id_digests(self, run: TrainingContext) -> None:
        """Splits of two versions of a file could overlap. Remote files have no other check."""
        if run.splits_file.exists() and read_json(run.splits_file) != self.id_digests:
            raise InputError(f"data.files have changed since {run.directory} was started")
        write_json(run.splits_file, self.id_digests)


def _validate_files(
    run: TrainingContext, importers: Mapping[str, DatasetImporter], heldout_source: str
) -> tuple[frozenset[str], dict[str, str]]:
    """Return the held-out document ids, and a digest of each file's ids."""
    summaries = {split: importer.validate() for split, importer in importers.items()}
    heldout_ids = _select_heldout_ids(run, summaries, heldout_source)
    for split, summary in summaries.items():
        if split == "heldout":
            continue
        file = importers[split].file
        if run.config.uses_teacher_labels(split) and not (
            file.has_explanations or summary.has_contexts
        ):
            raise InputError(f"{file.path} lacks the text that the teacher needs for {split}")
        num_heldout = len(summary.document_ids & heldout_ids)
        if num_heldout == len(summary.document_ids):
            raise InputError(f"{file.path}: all of its documents are held out, so none can train")
        if num_heldout and split != heldout_source:
            logger.warning(
                f"{file.path}: {num_heldout} of its documents are held out, and will not train"
            )
    return heldout_ids, {
        split: compute_digest(sorted(summary.document_ids)) for split, summary in summaries.items()
    }


def _select_heldout_ids(
    run: TrainingContext, summaries: Mapping[str, DatasetSummary], heldout_source: str
) -> frozenset[str]:
    """Select all of a held-out file, or a seeded sample of at most half of a training file."""
    candidates = summaries[heldout_source].document_ids
    if heldout_source == "heldout":
        return frozenset(candidates)
    fractions = run.config.get_split_fractions()
    num_documents = sum(len(summary.document_ids) for summary in summaries.values())
    requested_size = compute_split_sizes(max(num_documents, len(fractions)), fractions)["heldout"]
    shuffled = sorted(candidates, key=lambda id_: compute_digest(run.config.seed, id_))
    return frozenset(shuffled[: min(requested_size, max(1, len(candidates) // 2))])


def export_run_datasets(run_directory: Path, output_directory: Path) -> dict[str, int]:
    """Write a run's training splits in the stage schemas of kitft and EasyNLA.

    Args:
        run_directory: A run whose splits have been extracted and labelled.
        output_directory: A new directory.

    Returns:
        The number of rows in each file, by name.
    """
    config = RunDirectory(run_directory).read_config()
    run = TrainingContext(config.replace(mesh=MeshConfig(), attention="auto"), run_directory)
    files = {
        split: DatasetFile(
            run.get_labelled_path(split)
            if split in LABELLED_SPLITS
            else run.run_directory.get_data_path(split)
        )
        for split in config.get_used_splits()
        if split != "heldout"
    }
    templates = Templates(run.av_metadata, run.ar_metadata.template)
    with atomic_write(output_directory.absolute()) as temporary_directory:
        return {
            f"{stage}.parquet": convert_dataset(
                file, temporary_directory / f"{stage}.parquet", stage=stage, templates=templates
            )
            for stage, file in files.items()
        }
