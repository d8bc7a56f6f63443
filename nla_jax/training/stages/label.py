"""The `label` stage: explanations for the SFT splits."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nla_jax.arithmetic import ceil_divide
from nla_jax.checkpoints.prompts import split_template
from nla_jax.data.activations import (
    CONTEXT_COLUMN,
    DOCUMENT_COLUMN,
    EXPLANATION_COLUMN,
    VECTOR_COLUMN,
    get_contexts,
    get_vectors,
)
from nla_jax.data.dataset_files import DatasetFile, write_dataset
from nla_jax.evaluation.contexts import encode_contexts
from nla_jax.inference.activations import lookup_embeddings
from nla_jax.llm.client import LLMClient, check_outcomes
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.storage.chunk_cache import ChunkedMap
from nla_jax.storage.parquet import ParquetRows
from nla_jax.teachers.llm import request_explanations
from nla_jax.teachers.topics import CONTEXT_CHARACTERS, TopicModel
from nla_jax.training.context import TrainingContext
from nla_jax.training.stages.evaluate import open_run_nla

TEACHER_ROWS_PER_CHUNK = 2048
AV_ROWS_PER_CHUNK = 512
MAX_TOPIC_MODEL_ROWS = 2**15
OUTCOME_COLUMN = "outcome"


def check_teacher(run: TrainingContext) -> None:
    """Validate the prompt and the client settings of an LLM teacher, if a split will need it."""
    teacher = run.config.teacher
    sources = [getattr(run.config.data.files, split, None) for split in _list_unlabelled(run)]
    if teacher.ask and not all(path and DatasetFile(path).has_explanations for path in sources):
        split_template(teacher.prompt, "text")
        LLMClient(teacher.ask, run.runtime)


def label_splits(run: TrainingContext) -> None:
    """Label each SFT split that has no explanations yet with the configured teacher."""
    splits = _list_unlabelled(run)
    if not splits:
        return
    client = topics = None
    if run.config.teacher.ask:
        client = LLMClient(run.config.teacher.ask, run.runtime)
        run.release_base_model()
    else:
        topics = _fit_topic_model(run)
    for split in splits:
        _label_split(run, split, client, topics)


def label_with_av(run: TrainingContext, split: str) -> None:
    """Label `split` with the SFT AV's greedy outputs, including unclosed and empty ones."""
    output = run.get_labelled_path(split)
    if run.path_exists(output):
        return
    columns = set(ParquetRows(run.run_directory.get_data_path(split)).columns) - {
        EXPLANATION_COLUMN
    }
    rows = ParquetRows(run.run_directory.get_data_path(split), columns)
    nla = open_run_nla(run, "av_sft")

    def explain_chunk(chunk: slice) -> pa.Table:
        table = rows[chunk]
        explanations = nla.explain(get_vectors(table, width=nla.width))
        texts = pa.array([explanation.text for explanation in explanations], pa.string())
        return table.append_column(EXPLANATION_COLUMN, texts)

    chunks = ChunkedMap(f"explain {split}", len(rows), AV_ROWS_PER_CHUNK, explain_chunk)
    with chunks.run_resumable(output, split, run.runtime.mesh) as tables:
        distributed.run_on_main_process(
            lambda: write_dataset(output, tables, run.base_model, run.layer, corpus=run.corpus_name)
        )


def _list_teacher_splits(run: TrainingContext) -> list[str]:
    return [
        split for split in run.config.get_used_splits() if run.config.uses_teacher_labels(split)
    ]


def _list_unlabelled(run: TrainingContext) -> list[str]:
    return [
        split
        for split in _list_teacher_splits(run)
        if not run.path_exists(run.get_labelled_path(split))
    ]


def _fit_topic_model(run: TrainingContext) -> TopicModel | None:
    """Fit on evenly spaced rows of one split, which is the same when the stage resumes."""
    if not run.config.teacher.related_words:
        return None
    split = next(
        name
        for name in _list_teacher_splits(run)
        if run.get_labelled_path(name) != run.run_directory.get_data_path(name)
    )
    rows = ParquetRows(
        run.run_directory.get_data_path(split), [VECTOR_COLUMN, CONTEXT_COLUMN, DOCUMENT_COLUMN]
    )
    stride = ceil_divide(len(rows), MAX_TOPIC_MODEL_ROWS)
    tables = []
    for table in rows:
        sample = table.take(np.arange(0, len(table), stride))
        suffixes = pc.utf8_slice_codeunits(sample[CONTEXT_COLUMN], -CONTEXT_CHARACTERS)
        tables.append(sample.drop_columns(CONTEXT_COLUMN).append_column(CONTEXT_COLUMN, suffixes))
    sample = pa.concat_tables(tables)
    return TopicModel.fit(
        run.tokenizer,
        partial(lookup_embeddings, run.base),
        get_vectors(sample),
        sample[CONTEXT_COLUMN].to_pylist(),
        sample[DOCUMENT_COLUMN].to_pylist(),
    )


def _label_split(
    run: TrainingContext, split: str, client: LLMClient | None, topics: TopicModel | None
) -> None:
    rows = ParquetRows(run.run_directory.get_data_path(split))
    output = run.get_labelled_path(split)
    teacher = run.config.teacher
    subject = f"the teacher of {split}"

    def label_chunk(chunk: slice) -> pa.Table:
        table = rows[chunk]
        contexts = get_contexts(table)
        if client:
            labels, outcomes = request_explanations(client, teacher.prompt, contexts)
        else:
            vectors = get_vectors(table, width=run.base_model.config.hidden_size)
            token_rows = encode_contexts(run.base_model, contexts, rows.path, chunk.start)
            labels = list(teacher.explain(run.base, run.tokenizer, topics, vectors, token_rows))
            outcomes = ["ok"] * len(table)
        if chunk.start == 0:  # fail early, before paying for the remaining requests
            check_outcomes(Counter(outcomes), subject)
        table = table.append_column(EXPLANATION_COLUMN, pa.array(labels, pa.string()))
        return table.append_column(OUTCOME_COLUMN, pa.array(outcomes, pa.string()))

    def drop_failed_rows(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        outcome_counts: Counter[str] = Counter()
        for table in tables:
            outcome_counts.update(table[OUTCOME_COLUMN].to_pylist())
            yield table.filter(table[EXPLANATION_COLUMN].is_valid()).drop_columns(OUTCOME_COLUMN)
        if failure_summary := check_outcomes(outcome_counts, subject):
            logger.warning(f"{failure_summary}; those rows are left out")

    chunks = ChunkedMap(f"label {split}", len(rows), TEACHER_ROWS_PER_CHUNK, label_chunk)
    uses_devices = teacher.ask is None or teacher.ask.kind == "local"
    with chunks.run_resumable(output, split, run.runtime.mesh if uses_devices else None) as tables:
        distributed.run_on_main_process(
            lambda: write_dataset(
                output, drop_failed_rows(tables), run.base_model, run.layer, corpus=run.corpus_name
            )
        )
