"""The `extract` stage: each split's activations, from a corpus, dataset files or generated text."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa

from nla_jax.data.corpus import (
    Corpus,
    DocumentFile,
    build_documents_table,
    compute_text_digest,
    write_documents,
)
from nla_jax.data.extraction import Extractor
from nla_jax.data.provenance import compute_fingerprints, describe_change
from nla_jax.data.readers import list_data_files
from nla_jax.data.splits import compute_split_sizes, split_ids
from nla_jax.data.synthetic import generate_documents
from nla_jax.errors import InputError
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.files import read_json, write_json
from nla_jax.storage.parquet import write_parquet
from nla_jax.training.context import TrainingContext
from nla_jax.training.stages.datasets import DatasetImportPlan

FINGERPRINTS_FILE = "data/sources.json"
GENERATED_DOCUMENTS_PER_CHUNK = 256
MAX_GENERATED_TOKENS = 256


def prepare_extraction(run: TrainingContext) -> Callable[[], None]:
    """Validate the run's input data, without running the model or writing a file.

    Returns:
        The stage. It extracts the splits that are missing.

    Raises:
        InputError: If the data is invalid, or has changed since the run was started.
    """
    data = run.config.data
    missing_splits = [
        s
        for s in run.config.get_used_splits()
        if not run.path_exists(run.run_directory.get_data_path(s))
    ]
    is_started = run.path_exists(run.splits_file)
    if is_started:
        distributed.run_on_main_process(partial(_check_inputs_unchanged, run))
    if not missing_splits:
        return lambda: None
    fingerprints = distributed.run_on_main_process(
        lambda: {} if is_started else compute_fingerprints(_list_input_files(run))
    )
    import_plan = DatasetImportPlan.from_run(run) if data.files else None
    copy_corpus = _prepare_corpus_copy(run) if data.corpus and not is_started else None

    def extract() -> None:
        if not is_started and (data.files or data.corpus):
            path = run.directory / FINGERPRINTS_FILE
            distributed.run_on_main_process(lambda: write_json(path, fingerprints))
        if import_plan:
            import_plan.write_splits(run, missing_splits)
            return
        if copy_corpus:
            distributed.run_on_main_process(copy_corpus)
        for split in missing_splits:
            if not run.path_exists(_get_corpus_path(run, split)):
                _generate_corpus(run, split)
            documents = DocumentFile(_get_corpus_path(run, split))
            _make_extractor(run, split).write(
                documents, split, run.corpus_name, run.run_directory.get_data_path(split)
            )

    return extract


def _list_input_files(run: TrainingContext) -> list[Path]:
    """List the local files of `data.corpus` or `data.files` that exist."""
    data = run.config.data
    if data.corpus and Path(data.corpus).exists():
        return list_data_files(Path(data.corpus), log_skipped=False)
    sources = [getattr(data.files, split, None) for split in run.config.get_used_splits()]
    return [Path(source) for source in sources if source and Path(source).is_file()]


def _check_inputs_unchanged(run: TrainingContext) -> None:
    """An input that no longer exists is no error: the run has its own copy of the data."""
    corpus = run.config.data.corpus
    if corpus and not Path(corpus).exists():
        return
    path = run.directory / FINGERPRINTS_FILE
    if not path.exists():
        if corpus and not _matches_corpus_copy(run):
            logger.warning(
                f"{corpus} no longer gives the documents that {run.directory} was started with; "
                "the run keeps its own copy, so choose another --out to train on the new ones"
            )
        return
    files = _list_input_files(run)
    recorded = read_json(path)
    if not corpus:
        recorded = {name: entry for name, entry in recorded.items() if Path(name) in files}
    if change := describe_change(recorded, files):
        raise InputError(
            f"{change} since {run.directory} was started; restore it to resume, or choose "
            "another --out"
        )


def _matches_corpus_copy(run: TrainingContext) -> bool:
    """Compare the texts of a run that has no fingerprints with those that its corpus now gives.

    Earlier releases read fewer formats, so a difference does not prove that the corpus changed.
    """
    paths = [_get_corpus_path(run, split) for split in run.config.get_used_splits()]
    copied = {
        compute_text_digest(document.text)
        for path in paths
        if path.exists()
        for document in DocumentFile(path)
    }
    try:
        corpus, ids_by_split = _split_corpus(run)
    except InputError:
        return False
    ids = set[str]().union(*(ids_by_split[split] for split in run.config.get_used_splits()))
    return copied == {compute_text_digest(document.text) for document in corpus.read_in_order(ids)}


def _split_corpus(run: TrainingContext) -> tuple[Corpus, dict[str, set[str]]]:
    data = run.config.data
    assert data.corpus is not None
    corpus = Corpus(
        data.corpus,
        data.max_documents,
        run.config.seed,
        text_column=data.text_column,
        group_column=data.group_column,
    )
    return corpus, split_ids(corpus.ids, run.config.get_split_fractions())


def _prepare_corpus_copy(run: TrainingContext) -> Callable[[], None]:
    """Split and validate the corpus. The main process calls the result to copy it into the run."""
    corpus: Corpus
    ids_by_split: dict[str, set[str]]

    def validate_corpus() -> None:
        nonlocal corpus, ids_by_split
        corpus, ids_by_split = _split_corpus(run)
        for split in run.config.get_used_splits():
            documents = corpus.read_in_order(ids_by_split[split])
            _make_extractor(run, split).validate(documents, f"the {split} split")

    def copy_corpus() -> None:
        # All splits come from one scan: splits of two versions of a corpus could overlap.
        for split in run.config.get_used_splits():
            write_documents(_get_corpus_path(run, split), corpus.read_shuffled(ids_by_split[split]))
        write_json(run.splits_file, {split: len(ids) for split, ids in ids_by_split.items()})

    distributed.run_on_main_process(validate_corpus)
    return copy_corpus


def _generate_corpus(run: TrainingContext, split: str) -> None:
    config = run.config
    path = _get_corpus_path(run, split)
    sizes = compute_split_sizes(config.data.max_documents, config.get_split_fractions())
    first_row = sum(list(sizes.values())[: list(sizes).index(split)])
    max_new_tokens = min(config.data.get_extraction(split).max_tokens, MAX_GENERATED_TOKENS)

    def generate_chunk(chunk: slice) -> pa.Table:
        rows = range(first_row + chunk.start, first_row + chunk.stop)
        return build_documents_table(
            generate_documents(run.base_model, run.base, rows, max_new_tokens, config.seed)
        )

    chunks = ChunkedMap(
        f"write {split}", sizes[split], GENERATED_DOCUMENTS_PER_CHUNK, generate_chunk
    )
    with chunks.run_resumable(path, split, run.runtime.mesh) as tables:
        distributed.run_on_main_process(lambda: write_parquet(path, tables))


def _get_corpus_path(run: TrainingContext, split: str) -> Path:
    return run.run_directory.get_data_path(f"{split}_corpus")


def _make_extractor(run: TrainingContext, split: str) -> Extractor:
    config = run.config.data.get_extraction(split)
    return Extractor(run.base_model, run.runtime, run.layer, config, run.config.seed)
