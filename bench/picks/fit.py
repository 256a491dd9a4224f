"""Fits the GEMM model's networks to files of rankings, and writes their weights as C++.

    python bench/picks/fit.py bench/results/rankings/*.jsonl

The analytic model in kernels/gemm_model splits a config's time into terms, and describes it by
features; `cubist-rank estimate` prints both. A network reads the features and scales each term.
An ensemble's times are averaged, since a pick among hundreds of configs finds one network's errors.
It is first fitted without a fifth of the problems, to score its picks on those, and then on all.
"""

import argparse
import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

Array = Any  # of NumPy, which the linter's environment lacks

ROOT = Path(__file__).resolve().parents[2]
HIDDEN = (64, 32)
ENSEMBLE_SIZE = 4
CLOCKS_PER_US = 1750
MOST_LOG_FACTOR = 1.5  # bounds the network's say, on problems unlike any that it has seen
PROBLEMS_PER_STEP = 16
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.05
HUBER_WIDTH = 0.03


@dataclass
class Problem:
    """One ranking. The arrays have a row for each config."""

    gemm: dict[str, Any]
    configs: list[str]
    us: Array
    terms: Array
    features: Array
    is_offered: Array
    cublas_us: float

    def weights(self) -> Array:
        """Errors matter most among the configs that might be picked."""
        weights = 0.1 + (self.us.min() / self.us) ** 6
        return weights / weights.sum()


def read_problems(program: Path, path: Path) -> list[Problem]:
    lines = subprocess.check_output([program, "estimate", path], text=True).splitlines()
    return [
        Problem(
            gemm=row["gemm"],
            configs=row["configs"],
            us=np.array(row["us"], np.float32),
            terms=np.array(row["terms"], np.float32),
            features=np.array(row["features"], np.float32),
            is_offered=np.array(row["is_offered"]),
            cublas_us=row["cublas_us"],
        )
        for row in map(json.loads, lines)
    ]


class Network:
    """A perceptron with ReLUs, on features that are clamped to the range that it was fitted on."""

    def __init__(self, problems: list[Problem], random: np.random.Generator) -> None:
        features = np.concatenate([problem.features for problem in problems])
        self.least, self.most = features.min(0), features.max(0)
        self.mean, self.spread = features.mean(0), np.maximum(features.std(0), 0.25)
        widths = (features.shape[1], *HIDDEN, problems[0].terms.shape[1])
        self.weights = [
            (random.standard_normal((rows, columns)) * 0.5 / rows**0.5).astype(np.float32)
            for rows, columns in pairwise(widths)
        ]
        self.biases = [np.zeros(columns, np.float32) for columns in widths[1:]]

    def activations(self, features: Array) -> list[Array]:
        """Each layer's input, and then the factors' logarithms over their bound."""
        values = [(features.clip(self.least, self.most) - self.mean) / self.spread]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            sums = values[-1] @ weight + bias
            values.append(np.tanh(sums) if weight is self.weights[-1] else np.maximum(sums, 0))
        return values

    def times(self, problem: Problem) -> Array:
        factors = np.exp(MOST_LOG_FACTOR * self.activations(problem.features)[-1])
        return (problem.terms * factors).sum(1)

    def gradients(self, problems: list[Problem]) -> list[Array]:
        """Of a Huber loss on log times. What all of a problem's configs share counts for little."""
        values = self.activations(np.concatenate([problem.features for problem in problems]))
        terms = np.concatenate([problem.terms for problem in problems])
        terms = terms * np.exp(MOST_LOG_FACTOR * values[-1])
        times = terms.sum(1)
        ends = np.cumsum([len(problem.us) for problem in problems])
        slopes = []
        for problem, own in zip(problems, np.split(times, ends[:-1]), strict=True):
            weights = problem.weights()
            errors = np.log(own / (CLOCKS_PER_US * problem.us))
            shared = weights @ errors
            slope = weights * (errors - shared).clip(-HUBER_WIDTH, HUBER_WIDTH)
            slopes.append(slope + weights * (0.05 * shared - slope.sum()))
        back = (np.concatenate(slopes) / times)[:, None] * terms * (1 - values[-1] ** 2)
        of_weights: list[Array] = []
        of_biases: list[Array] = []
        for weight, inputs in zip(self.weights[::-1], values[-2::-1], strict=True):
            of_weights.insert(0, inputs.T @ back)
            of_biases.insert(0, back.sum(0))
            back = (back @ weight.T) * (inputs > 0)
        return of_weights + of_biases


def fit(problems: list[Problem], steps: int, seed: int) -> Network:
    """AdamW, with a rate that falls to nothing."""
    random = np.random.default_rng(seed)
    network = Network(problems, random)
    parameters = network.weights + network.biases
    means = [np.zeros_like(parameter) for parameter in parameters]
    squares = [np.zeros_like(parameter) for parameter in parameters]
    for step in range(steps):
        batch = [problems[i] for i in random.integers(len(problems), size=PROBLEMS_PER_STEP)]
        rate = LEARNING_RATE * min(step / 300, 1 - step / steps)
        for parameter, mean, square, gradient in zip(
            parameters, means, squares, network.gradients(batch), strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 + 1e-16 - square)
            parameter -= rate * (mean / np.sqrt(square) + WEIGHT_DECAY * parameter)
    return network


def fit_ensemble(problems: list[Problem], steps: int) -> list[Network]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(fit, problems, steps), range(ENSEMBLE_SIZE)))


def mean_times(ensemble: list[Network], problems: list[Problem]) -> list[Array]:
    return [np.mean([each.times(problem) for each in ensemble], axis=0) for problem in problems]


def report(title: str, problems: list[Problem], times: list[Array]) -> None:
    """How the picks by these times compare with the best configs, and with cuBLAS."""
    picked = np.array(
        [
            problem.us[np.where(problem.is_offered, time, np.inf).argmin()]
            for problem, time in zip(problems, times, strict=True)
        ]
    )
    ratios = np.array([problem.us.min() for problem in problems]) / picked
    cublas = np.array([problem.cublas_us for problem in problems]) / picked
    print(
        f"{title}: {np.exp(np.log(ratios).mean()):.3f} of the best on {len(problems)} problems,"
        f" {np.quantile(ratios, 0.02):.3f} at the 2nd percentile, {ratios.min():.3f} at worst;"
        f" {np.exp(np.log(cublas[cublas > 0]).mean()):.3f} of cuBLAS"
    )


def listed(values: Array) -> str:
    numbers = [f"{value:.5f}F," for value in values.flat]
    return "\n".join("".join(numbers[i : i + 10]) for i in range(0, len(numbers), 10))


def layers_of(network: Network) -> str:
    """With the features' scaling folded into the first layer."""
    weights = [network.weights[0] / network.spread[:, None], *network.weights[1:]]
    biases = [network.biases[0] - network.mean @ weights[0], *network.biases[1:]]
    return ",\n".join(
        f"{{{{\n{listed(weight)}}}, {{\n{listed(bias)}}}}}"
        for weight, bias in zip(weights, biases, strict=True)
    )


def source_of(ensemble: list[Network]) -> str:
    first = ensemble[0]
    widths = ", ".join(str(width) for width in (len(first.mean), *map(len, first.biases)))
    networks = ",\n".join(f"{{{layers_of(network)}}}" for network in ensemble)
    return (
        "// Written by bench/picks/fit.py.\n"
        f"constexpr f32 most_log_factor = {MOST_LOG_FACTOR}F;\n"
        f"constexpr std::array least_features{{\n{listed(first.least)}}};\n"
        f"constexpr std::array most_features{{\n{listed(first.most)}}};\n"
        f"constexpr std::array<Network<{widths}>, {len(ensemble)}> ensemble{{{{\n{networks}}}}};\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits the GEMM model's networks.")
    parser.add_argument("rankings", nargs="+", type=Path, help="files of `cubist-rank measure`")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/cubist-rank")
    parser.add_argument("--output", type=Path, default=ROOT / "kernels/gemm_model/weights.inc")
    parser.add_argument("--steps", type=int, default=24000)
    arguments = parser.parse_args()

    problems = [p for path in arguments.rankings for p in read_problems(arguments.program, path)]
    held_out = problems[4::5]
    seen = [problem for i, problem in enumerate(problems) if i % 5 != 4]
    report("analytic", held_out, [problem.terms.sum(1) for problem in held_out])
    report("fitted, held out", held_out, mean_times(fit_ensemble(seen, arguments.steps), held_out))

    ensemble = fit_ensemble(problems, arguments.steps)
    report("fitted on all", problems, mean_times(ensemble, problems))
    arguments.output.write_text(source_of(ensemble))


if __name__ == "__main__":
    main()
