"""Asynchronous, atomic checkpoints of one training stage."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers

from nla_jax.errors import wrap_errors
from nla_jax.storage.paths import get_orbax_path


class CheckpointManager:
    """Keeps the latest checkpoints and the one with the best validation score.

    The step determines the random streams and the data position, so they are not saved.

    Args:
        directory: The stage's local or `gs://` checkpoint directory.
        state: A pytree with the shapes, dtypes and shardings to restore to.
        num_to_keep: How many of the latest checkpoints to keep.

    Attributes:
        latest_step: The step to resume from; 0 if there was no checkpoint.
        best_step: The step with the best score; None while no step has beaten the baseline.
    """

    def __init__(self, directory: Path, state: Any, num_to_keep: int) -> None:
        self._directory = directory
        self._abstract_state = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding),
            state,
        )
        self.best_step: int | None = None
        self._best_score: float | None = None
        self._keep_latest = checkpoint_managers.LatestN(num_to_keep)
        self._policy = checkpoint_managers.AnyPreservationPolicy([self._keep_latest])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        with self._wrap_write_errors():
            self._manager = ocp.CheckpointManager(get_orbax_path(directory), options=options)
        self.latest_step: int = self._manager.latest_step() or 0
        if self.latest_step:
            best = self._restore_items(self.latest_step, best=ocp.args.JsonRestore())["best"]
            self._set_best(best["step"], best["score"])

    def restore(self, step: int) -> Any:
        """Restore the state of `step` onto the current mesh."""
        restore_args = ocp.args.StandardRestore(self._abstract_state)
        return self._restore_items(step, state=restore_args)["state"]

    def set_baseline_score(self, score: float) -> None:
        """Set the validation score before training, which a step must beat to become the best."""
        self._best_score = score

    def is_improvement(self, score: float) -> bool:
        return self._best_score is None or score > self._best_score

    def save(self, step: int, state: Any, best_score: float | None = None) -> None:
        """Start saving a checkpoint, after the previous one has been written.

        Args:
            step: The number of completed steps.
            state: The pytree to save.
            best_score: The validation score, if it makes `step` the best one.

        Raises:
            InputError: If this save or the previous one fails.
        """
        self.wait_until_finished()
        if best_score is not None:
            self._set_best(step, best_score)
        best = ocp.args.JsonSave({"step": self.best_step, "score": self._best_score})
        with self._wrap_write_errors():
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), best=best)
            self._manager.save(step, args=items, force=True)

    def wait_until_finished(self) -> None:
        with self._wrap_write_errors():
            self._manager.wait_until_finished()

    def _set_best(self, step: int | None, score: float | None) -> None:
        self.best_step = step
        self._best_score = score
        # `BestN` would rank by Orbax metrics, which neither the baseline nor older runs have.
        keep_best = checkpoint_managers.CustomSteps([] if step is None else [step])
        self._policy.policies = [self._keep_latest, keep_best]

    def _restore_items(self, step: int, **items: Any) -> Any:
        with wrap_errors(f"the checkpoint {self._directory / str(step)} is corrupt", Exception):
            return self._manager.restore(step, args=ocp.args.Composite(**items))

    def _wrap_write_errors(self) -> AbstractContextManager[None]:
        return wrap_errors(
            f"cannot write {self._directory} (earlier checkpoints are intact)", Exception
        )
