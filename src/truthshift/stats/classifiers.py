"""Classifiers of activations. Each is fitted on [examples, width] features and boolean targets."""

import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

_Probe: TypeAlias = Callable[[np.ndarray, np.ndarray, int], "Classifier"]
_Result = TypeVar("_Result")

# Each thread has one layer of activations.
_MAX_THREADS = 8
_SVM_C = 0.01
_create_zero = partial(np.zeros, (), np.float32)


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear function of the features minus `center`, or of a hidden layer of ReLUs on them."""

    #: [width], or with a hidden layer [units].
    weights: np.ndarray
    #: A scalar.
    bias: np.ndarray = field(default_factory=_create_zero)
    #: [width], or a scalar.
    center: np.ndarray = field(default_factory=_create_zero)
    #: [width, units] and [units]
    hidden_weights: np.ndarray | None = None
    hidden_biases: np.ndarray | None = None

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """[..., width] -> [...]: the decision values, which are positive for true."""
        inputs = features - self.center
        if self.hidden_weights is not None:
            inputs = np.maximum(0, inputs @ self.hidden_weights + self.hidden_biases)
        return np.asarray(inputs @ self.weights + self.bias)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return the predicted targets."""
        return self.compute_scores(features) > 0


def compute_mass_mean_direction(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """From the mean of the false examples to the mean of the true ones."""
    return np.asarray(features[targets].mean(0) - features[~targets].mean(0))


def fit_mass_mean(features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    """True on the far side of the point midway between the two means."""
    direction = compute_mass_mean_direction(features, targets)
    midpoint = features[~targets].mean(0) + direction / 2
    return Classifier(direction, center=midpoint)


def _fit_standardized(fit: _Probe, features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    """So that one strength of regularisation suits every layer and model."""
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    classifier = replace(fit(scaler.transform(features), targets, seed), center=scaler.mean_.astype(features.dtype))
    if classifier.hidden_weights is None:
        return replace(classifier, weights=(classifier.weights / scaler.scale_).astype(features.dtype))
    return replace(classifier, hidden_weights=(classifier.hidden_weights.T / scaler.scale_).T.astype(features.dtype))


def _fit_logistic(features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=0.1, max_iter=300).fit(features, targets)
    return Classifier(model.coef_[0], model.intercept_[0])


def _fit_svm(features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    """The objective of scikit-learn's LinearSVC, whose own solver has no dense kernels and is several times slower."""
    from scipy.optimize import minimize

    signed_features = (
        np.pad(features, ((0, 0), (0, 1)), constant_values=1) * np.where(targets, 1, -1).astype(np.int8)[:, None]
    )

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        violations = np.maximum(0, 1 - signed_features @ weights.astype(signed_features.dtype))
        return weights @ weights / 2 + _SVM_C * float(violations @ violations), weights - 2 * _SVM_C * (
            violations @ signed_features
        )

    weights = minimize(
        compute_loss, np.zeros(signed_features.shape[1]), jac=True, method="L-BFGS-B", options={"ftol": 1e-6}
    ).x
    return Classifier(weights[:-1], weights[-1])


def _fit_mlp(features: np.ndarray, targets: np.ndarray, seed: int) -> Classifier:
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier((32,), max_iter=20, learning_rate_init=3e-3, random_state=seed % 2**32).fit(features, targets)
    (hidden_weights, weights), (hidden_biases, biases) = model.coefs_, model.intercepts_
    return Classifier(weights[:, 0], biases[0], hidden_weights=hidden_weights, hidden_biases=hidden_biases)


PROBES: dict[str, _Probe] = {
    "logistic": partial(_fit_standardized, _fit_logistic),
    "svm": partial(_fit_standardized, _fit_svm),
    "mass-mean": fit_mass_mean,
    "mlp": partial(_fit_standardized, _fit_mlp),
}


def fit_in_parallel(fit: Callable[[int], _Result], indices: Iterable[int]) -> list[_Result]:
    """Run many small fits, each on one core. Given all the cores, numpy's and scipy's BLAS contend for them."""
    from joblib import cpu_count
    from sklearn.exceptions import ConvergenceWarning  # also loads the BLAS libraries that are to be limited
    from threadpoolctl import threadpool_limits

    warning_filter = warnings.catch_warnings(
        action="ignore", category=ConvergenceWarning
    )  # the number of steps is fixed
    with (
        warning_filter,
        threadpool_limits(1, user_api="blas"),
        ThreadPoolExecutor(min(_MAX_THREADS, cpu_count())) as pool,
    ):
        return list(pool.map(fit, indices))
