"""What is dropped, against closed forms.

Every bound is five standard errors, which an honest sample passes but for one time in 1.7 million.
"""

import mxnet as mx
import numpy as np
import pytest

from support import reference
from support.helpers import drop

ERRORS = 5


def coverage(plane, block):
    """How many block positions cover each cell."""
    return reference.cover(np.ones([n - b + 1 for n, b in zip(plane, block)]), block)


def solve_chance(p, plane, block):
    low, high, k = 0.0, 1.0, coverage(plane, block)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if np.mean(1 - (1 - middle) ** k) < p else (low, middle)
    return low


def dropped_planes(plane, count=40_000, **options):
    return drop((count // 200, 200, *plane), **options).reshape(count, *plane) == 0


def assert_mean_near(samples, expected, slack=0.0):
    assert abs(samples.mean() - expected) <= ERRORS * samples.std() / len(samples) ** 0.5 + slack


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < ERRORS / a.size**0.5


@pytest.mark.parametrize(
    ("plane", "block", "p"),
    [
        ((14, 14), (7, 7), 0.1),
        ((14, 14), (7, 7), 0.5),
        ((14, 14), (7, 7), 0.9),
        ((7, 7), (7, 7), 0.1),
        ((10, 13), (2, 4), 0.3),
        ((9, 9), (1, 1), 0.12),
        ((9, 9), (1, 1), 0.3),
        ((14, 14), (3, 3), 0.002),
        ((50,), (6,), 0.2),
        ((5, 6, 7), (2, 3, 3), 0.2),
    ],
)
def test_fraction_and_each_cells_frequency(ctx, plane, block, p):
    dropped = dropped_planes(plane, keep_prob=1 - p, block_size=block)
    assert_mean_near(dropped.reshape(len(dropped), -1).mean(1), p)
    expected = 1 - (1 - solve_chance(p, plane, block)) ** coverage(plane, block)
    error = np.sqrt(expected * (1 - expected) / len(dropped))
    assert (abs(dropped.mean(0) - expected) <= ERRORS * error + 1 / len(dropped)).all()


@pytest.mark.parametrize(
    ("size", "block", "p", "fraction"),
    [
        (14, 7, 0.1, 0.0929),
        (7, 7, 0.1, 0.1),
        (56, 7, 0.1, 0.0946),
        (16, 9, 0.3, 0.2422),
        (14, 7, 0.5, 0.3582),
    ],
)
def test_the_papers_formula_drops_less(ctx, size, block, p, fraction):
    count = 4_000 if size > 20 else 80_000
    dropped = dropped_planes((size, size), count, p=p, block_size=block, calibrate=False)
    assert_mean_near(dropped.mean((1, 2)), fraction, slack=5e-5)  # the figures are rounded


@pytest.mark.parametrize(
    ("plane", "block", "p"),
    [((14, 14), (7, 7), 0.1), ((2048, 2048), (1024, 1024), 1e-4), ((9, 20, 30), (4, 5, 20), 0.7)],
)
def test_the_formats_chance_solves_the_closed_form(plane, block, p):
    chance = reference.start_chance(p, plane, block)
    fraction = np.mean(-np.expm1(coverage(plane, block) * np.log1p(-chance)))
    assert fraction == pytest.approx(p, rel=1e-6)


@pytest.mark.parametrize("p", [0.02, 0.12, 0.3])
def test_starts_are_independent(ctx, p):
    starts = drop((8, 1, 2**18), p=p, block_size=1) == 0
    for distance in (1, 2, 31, 32, 64, 256):
        assert_uncorrelated(starts[..., distance:], starts[..., :-distance])
    # Sums over a stretch must spread as a binomial's do, or chunks would show.
    sums = starts.reshape(-1, 256).sum(1)
    assert_mean_near((sums - 256 * p) ** 2, 256 * p * (1 - p))


def test_planes_and_calls_are_independent(ctx):
    first, second = (
        (drop((128, 128, 14, 14), p=0.2, block_size=5) == 0).mean((2, 3)) for _ in range(2)
    )
    assert_uncorrelated(first[1:], first[:-1])
    assert_uncorrelated(first[:, 1:], first[:, :-1])
    assert_uncorrelated(first, second)


def test_neighbouring_seeds_are_independent(ctx):
    def fractions(**options):
        return (drop((64, 128, 14, 14), p=0.2, **options) == 0).mean((2, 3))

    assert_uncorrelated(fractions(seed=1), fractions(seed=2))
    assert_uncorrelated(fractions(seed=1), fractions(seed=2**32 + 1))
    mx.random.seed(1)
    first = fractions()
    mx.random.seed(2)
    assert_uncorrelated(first, fractions())
