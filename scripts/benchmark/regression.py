"""Paired vectors with a decaying spectrum, and the scikit-learn baseline of ridge regression."""

import time
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from benchmark.workload import Trial, Workload

PAIRS_PER_DOCUMENT, SHARED_RANK = 5, 256
Matrix = Float[np.ndarray, "B D"]


def make_paired_vectors(num_rows: int, sizes: tuple[int, int]) -> tuple[Matrix, Matrix, list[int]]:
    rng = np.random.default_rng(0)
    shared = rng.standard_normal((num_rows, SHARED_RANK), np.float32)
    shared /= np.arange(1, SHARED_RANK + 1, dtype=np.float32) ** 0.5
    sources, targets = (
        shared @ rng.standard_normal((SHARED_RANK, size), np.float32)
        + 2 * rng.standard_normal((num_rows, size), np.float32)
        + 1
        for size in sizes
    )
    return sources, targets, [row // PAIRS_PER_DOCUMENT for row in range(num_rows)]


def make_sklearn_trial(workload: Workload) -> Trial:
    """Time the faster of `RidgeCV` and a loop over the penalties, in float32."""
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.preprocessing import normalize

    sources, targets, _ = make_paired_vectors(
        workload.case.num_rows, workload.case.regression_sizes
    )
    num_validation, saved = workload.case.num_rows // 10, workload.load_outputs()

    def fit_and_score(model: Ridge | RidgeCV) -> float:
        inputs, outputs = normalize(sources), normalize(targets)
        predicted = model.fit(inputs[num_validation:], outputs[num_validation:]).predict(
            inputs[:num_validation]
        )
        error = np.square(normalize(predicted) - outputs[:num_validation]).sum(1).mean()
        return float(1 - error / outputs[:num_validation].var(0).sum())

    methods: list[Callable[[], float]] = [
        lambda: max(fit_and_score(Ridge(alpha)) for alpha in saved["penalties"]),
        lambda: fit_and_score(RidgeCV(saved["penalties"].astype(np.float32))),
    ]

    def warm_up() -> dict[str, float]:
        start_time = time.perf_counter()
        fve = fit_and_score(Ridge(float(saved["penalty"])))
        loop_seconds = (time.perf_counter() - start_time) * len(saved["penalties"])
        start_time = time.perf_counter()
        methods[1]()
        if time.perf_counter() - start_time < loop_seconds:
            methods.reverse()
        return {"fve": fve}

    return Trial(warm_up, lambda: methods[0](), "float32")
