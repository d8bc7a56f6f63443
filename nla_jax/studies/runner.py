"""Running a study into an output directory, and resuming it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nla_jax.autoencoder.nla import NLA
from nla_jax.errors import InputError
from nla_jax.progress import make_progress_bar
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import count_shards
from nla_jax.storage.files import read_json, write_json
from nla_jax.storage.hashing import compute_digest
from nla_jax.storage.result_log import ResultLog, open_result_log
from nla_jax.storage.resume import check_same_settings, check_unused_directory
from nla_jax.studies import import_study
from nla_jax.studies.base import Job, Study, StudyOutputs, get_layer_if_given
from nla_jax.studies.model_pool import share_base_models
from nla_jax.studies.report import write_report

ROWS_FILE = "rows.jsonl"
METADATA_FILE = "study.json"
FITTED_FILE = "fitted.json"
CACHE_DIRECTORY = "cache"
ROW_ID_FIELDS = ("job", "trial")


def run_study(
    name: str,
    nla: NLA | Sequence[NLA],
    out: str | Path,
    *,
    limit: int | None = None,
    preset: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run the trials that `out` does not hold yet, and write the report.

    Args:
        name: The study, as `nla study --list` names it.
        nla: One NLA, or several for a study that compares them.
        out: The output directory.
        limit: Run only the first `limit` trials.
        preset: "published" selects the article's settings.
        **settings: Fields of the study's config. They override the preset.

    Returns:
        The content of `summary.json`.

    Raises:
        InputError: An argument is invalid, or `out` holds other files or results of other inputs.
    """
    directory = Path(out)
    nlas = share_base_models([nla] if isinstance(nla, NLA) else nla)
    study = make_study(name, preset, settings)
    _check_nlas(name, study, nlas)
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}")
    metadata: dict[str, Any] = {
        "study": name,
        "settings": study.config.model_dump(mode="json"),
        "nlas": list(map(_describe_nla, nlas)),
    }
    _check_output_directory(directory, metadata)
    with open_result_log(directory / ROWS_FILE, ROW_ID_FIELDS) as log:
        plan = study.make_plan(nlas, limit, directory / CACHE_DIRECTORY)
        log.check(
            lambda row: _compute_trial_key(plan.jobs[row["job"]], row["trial"]),
            "weights, dtypes or input files",
        )
        write_json(directory / METADATA_FILE, metadata)
        mesh = nlas[0].runtime.mesh
        chunk_factor = get_platform_profile(mesh).study_chunk_factor * count_shards(mesh, "batch")
        _run_pending_trials(name, plan.jobs, limit, study.trials_per_chunk * chunk_factor, log)
        rows = log.rows
        fitted = None
        if plan.fit:
            fitted = plan.fit(rows)
            write_json(directory / FITTED_FILE, {"trials": len(rows), "fitted": fitted})
        return write_report(study, metadata, StudyOutputs(directory, rows, fitted))


def redraw_report(out: str | Path, name: str | None = None) -> dict[str, Any]:
    """Rewrite the summary, the charts and the report from stored rows, without a model.

    Args:
        out: The output directory of a study.
        name: If given, the study that `out` must hold.

    Returns:
        The content of `summary.json`.

    Raises:
        InputError: `out` holds another study, or is unfinished.
    """
    directory = Path(out)
    metadata = read_json(directory / METADATA_FILE)
    if name not in (None, metadata["study"]):
        raise InputError(f"{directory} holds the study {metadata['study']}, not {name}")
    study = make_study(metadata["study"], None, metadata["settings"])
    rows = ResultLog(directory / ROWS_FILE, ROW_ID_FIELDS).rows
    if not rows:
        raise InputError(f"{directory} is unfinished; repeat its command to finish it")
    stored = read_json(directory / FITTED_FILE) if (directory / FITTED_FILE).exists() else {}
    fitted = stored["fitted"] if stored.get("trials") == len(rows) else None
    return write_report(study, metadata, StudyOutputs(directory, rows, fitted))


def make_study(name: str, preset: str | None, settings: Mapping[str, Any]) -> Study[Any, Any]:
    """Create a study from its settings.

    Args:
        name: The study.
        preset: "published" or None.
        settings: Config fields that override the preset.

    Returns:
        The study, with its validated config.

    Raises:
        InputError: The study, the preset or a key is unknown, or a value is invalid.
    """
    study_type = import_study(name)
    if preset not in (None, "published"):
        raise InputError(f"there is no preset {preset!r}; the only one is published")
    values = dict(study_type.published_preset) if preset else {}
    for key, value in settings.items():
        values[key] = str(value) if isinstance(value, Path) else value
    return study_type(study_type.config_class.parse(values, name))


def _check_nlas(name: str, study: Study[Any, Any], nlas: Sequence[NLA]) -> None:
    if not study.min_nlas <= len(nlas) <= study.max_nlas:
        expected = {1: "one NLA", 2: "two NLAs"}[study.min_nlas]
        if study.max_nlas > study.min_nlas:
            expected += " or more" if study.max_nlas > 2 else " or two"
        raise InputError(
            f"the study {name} takes {expected}, got {len(nlas)}; each --also adds one"
        )
    for nla in nlas:
        nla.require(*study.required_components)


def _run_pending_trials(
    title: str, jobs: Sequence[Job], limit: int | None, chunk_size: int, log: ResultLog
) -> None:
    trial_counts = [len(job.trials[:limit]) for job in jobs]
    pending = [
        [index for index in range(num_trials) if (job_index, index) not in log]
        for job_index, num_trials in enumerate(trial_counts)
    ]
    total = sum(trial_counts)
    with make_progress_bar(title, total, total - sum(map(len, pending))) as progress:
        for job_index, (job, indices) in enumerate(zip(jobs, pending, strict=True)):
            for start in range(0, len(indices), chunk_size):
                distributed.stop_if_requested()
                chunk = indices[start : start + chunk_size]
                rows = [
                    {
                        "job": job_index,
                        "trial": index,
                        "key": _compute_trial_key(job, index),
                        **job.trials[index],
                        **result,
                    }
                    for index, result in zip(chunk, job.run(chunk), strict=True)
                ]
                log.add(rows)
                progress.update(len(chunk))
            if job.cleanup:
                job.cleanup()


def _compute_trial_key(job: Job, trial_index: int) -> str:
    return compute_digest(job.version, job.trials[trial_index])


def _describe_nla(nla: NLA) -> dict[str, Any]:
    return {
        "base_model": nla.description.base_model or nla.checkpoint.config_source.name,
        "folders": list(map(str, nla.checkpoint.directories)),
        "layer": get_layer_if_given(nla),
        "dtype": nla.runtime.dtype,
        "approximate": nla.description.approximate,
    }


def _check_output_directory(directory: Path, metadata: Mapping[str, Any]) -> None:
    """Refuse to overwrite unrelated files, or to mix the results of different settings."""
    if not (directory / METADATA_FILE).exists():
        check_unused_directory(directory, "study", [CACHE_DIRECTORY])
    elif (directory / ROWS_FILE).exists():
        recorded = read_json(directory / METADATA_FILE)
        check_same_settings(
            directory,
            {"study": recorded["study"], **recorded["settings"]},
            {"study": metadata["study"], **metadata["settings"]},
        )
