"""The reference check passes right draws and catches wrong ones."""

import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks.posteriors import references

LABELS = ["scale", *(f"beta[{i}]" for i in range(1, 21))]
REFERENCE = {label: {"mean": 0.0, "sd": 1.0} for label in LABELS}


def standard_normal_chains(seed, correlation=0.7):
    noise = np.random.default_rng(seed).standard_normal((4, 1100, len(LABELS)))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 100:]


@pytest.mark.parametrize("seed", range(5))
def test_autocorrelated_right_draws_match(seed):
    assert references.compare(standard_normal_chains(seed), REFERENCE).matches


@pytest.mark.parametrize(("shift", "stretch", "moment"), [(0.3, 1, "mean"), (0, 1.2, "sd")])
def test_one_wrong_parameter_is_named(shift, stretch, moment):
    table = standard_normal_chains(0)
    table[..., 3] = shift + stretch * table[..., 3]
    agreement = references.compare(table, REFERENCE)
    assert not agreement.matches
    assert agreement.worst.startswith(f"{moment} of beta[3]")


def test_nan_draws_do_not_match():
    table = standard_normal_chains(0)
    table[0, 0, 0] = np.nan
    assert not references.compare(table, REFERENCE).matches


def test_draws_are_placed_by_label_whatever_their_plate_axes():
    table = standard_normal_chains(0)
    draws = {"beta": table[..., 1:, None], "unused": table, "scale": table[..., 0]}
    np.testing.assert_array_equal(references.tabulate(draws, REFERENCE), table)
