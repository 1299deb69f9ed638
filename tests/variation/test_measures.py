import itertools

import numpy as np
import pytest
import torch
from scipy.stats import norm

from oodbench.variation import measure, pairs, sup_variation
from oodbench.variation.distances import KL_FLOOR

FEATURES = {
    "normal": lambda random, shift: random.normal(shift),
    "relu": lambda random, shift: np.maximum(0, random.normal(shift - 0.7)),
    "dead": lambda random, shift: 0 * shift,
    "nearly dead": lambda random, shift: np.maximum(0, random.normal(shift - 3)),
    "heavy tail": lambda random, shift: shift + random.standard_t(1.5, len(shift)),
    "log-normal": lambda random, shift: np.exp(1.5 * random.normal(shift)),
    "outliers": lambda random, shift: random.normal(shift) + 1e4 * (random.random(len(shift)) < 0.01),
    "two values": lambda random, shift: 1.0 * (random.normal(shift) > 0),
}


def samples(seed, kinds):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 60, (3, 3))
    sizes[0, 0], sizes[1, 2] = 1, 0
    labels, domains = (np.repeat(index.ravel(), sizes.ravel()) for index in np.indices(sizes.shape))
    columns = [FEATURES[kind](random, random.normal(size=(3, 3))[labels, domains]) for kind in kinds]
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32), torch.tensor(labels), torch.tensor(domains)


def by_direct_summation(values, labels, domains, h, distance):
    """One feature in float64, on a fine grid around every sample."""
    step = h / 20
    grid = step * np.unique((np.round(values / step)[:, None] + np.arange(-120, 121)).ravel())
    cells = {(y, d): values[(labels == y) & (domains == d)] for y in set(labels) for d in set(domains)}
    densities = {cell: norm.pdf(grid[:, None], own, h).mean(axis=1) for cell, own in cells.items() if len(own) >= 2}

    def apart(first, second):
        p, q = densities[first], densities[second]
        if distance == "symmetric_kl":
            p, q = (np.maximum(density, KL_FLOOR / (h / 4)) for density in (p, q))
            return ((p - q) * np.log(p / q)).sum() * step / 2
        return np.abs(p - q).sum() * step / 2 if distance == "total_variation" else np.sqrt(((p - q) ** 2).sum() * step)

    variation = max(apart(a, b) for a, b in itertools.combinations(densities, 2) if a[0] == b[0])
    nearest = [
        min(apart((y, d), (z, d)) for d in set(domains) if (y, d) in densities and (z, d) in densities)
        for y, z in itertools.combinations(set(labels), 2)
    ]
    return variation, np.mean(nearest)


def both_ways(features, labels, domains, bandwidth=None, distance="total_variation"):
    fast = measure(features, labels, domains, bandwidth, distance)
    slow = [
        by_direct_summation(column, labels.numpy(), domains.numpy(), fast.bandwidth, distance)
        for column in features.double().numpy().T
    ]
    return torch.stack([fast.variation, fast.informativeness], dim=1).numpy(), np.array(slow)


@pytest.mark.parametrize("bandwidth", [None, 0.3, 0.03])
@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_direct_summation(seed, bandwidth):
    np.testing.assert_allclose(*both_ways(*samples(seed, FEATURES), bandwidth), atol=0.005)


@pytest.mark.parametrize("distance", ["l2", "symmetric_kl"])
def test_the_other_distances_agree_with_direct_summation(distance):
    np.testing.assert_allclose(
        *both_ways(*samples(0, ["normal", "relu", "dead"]), None, distance), rtol=0.02, atol=0.002
    )


def test_the_bandwidth_is_the_stated_rule():
    features, labels, domains = samples(1, ["normal", "relu"])
    cells = [features[(labels == y) & (domains == d)] for y in range(3) for d in range(3)]
    cells = [cell for cell in cells if len(cell) >= 2]
    expected = (
        1.06 * np.mean([len(cell) for cell in cells]) ** -0.2 * np.mean([cell.std(dim=0).numpy() for cell in cells])
    )
    assert measure(features, labels, domains).bandwidth == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("gap", [0.5, 1.0, 3.0])
def test_two_unit_normals(gap):
    domains = torch.arange(40_000) % 2
    features = torch.randn(40_000, 1, generator=torch.Generator().manual_seed(0)) + gap * domains[:, None]
    assert measure(features, 0 * domains, domains).variation.item() == pytest.approx(
        2 * norm.cdf(gap / 2) - 1, abs=0.015
    )


def test_colored_mnist_expands_with_the_slope_of_equation_11_2():
    random, flips = np.random.default_rng(0), np.array([0.1, 0.2, 0.9])
    domains, labels = np.arange(300_000) % 3, random.integers(2, size=300_000)
    colour = labels ^ (random.random(len(labels)) < flips[domains])
    features = torch.tensor(colour[:, None] * [2.0, 3.0, 6.0] + random.normal(size=(len(labels), 3)))
    labels, domains = torch.tensor(labels), torch.tensor(domains)
    seen = domains < 2
    slopes = (
        measure(features, labels, domains).variation / measure(features[seen], labels[seen], domains[seen]).variation
    )
    np.testing.assert_allclose(slopes, (0.9 - 0.1) / (0.2 - 0.1), rtol=0.1)


def test_the_search_over_directions_finds_what_single_features_miss():
    generator = torch.Generator().manual_seed(0)
    domains, signs = torch.arange(4000) % 2, 2.0 * (torch.arange(4000) // 2 % 2) - 1
    features = 4 * torch.stack([signs, signs * (1 - 2 * domains)], dim=1) + torch.randn(4000, 2, generator=generator)
    assert measure(features, 0 * domains, domains).variation.max() < 0.06
    assert sup_variation(features, 0 * domains, domains) > 0.9


def test_scale_offset_order_and_numbering_change_nothing():
    features, labels, domains = samples(2, ["normal", "relu", "log-normal"])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    changed = measure(1e-4 * features[order].double() + 1e3, 7 - 3 * labels[order], 10 * domains[order])
    torch.testing.assert_close(changed[:2], measure(features, labels, domains)[:2], atol=1e-4, rtol=0)


def test_features_that_are_constant_in_every_cell():
    labels, domains = torch.arange(40) % 2, torch.arange(40) // 20
    result = measure(torch.stack([0.1 * labels, 0.7 * domains, 0.0 * labels], dim=1), labels, domains)
    torch.testing.assert_close(torch.stack(result[:2]), torch.tensor([[0.0, 1, 0], [1, 0, 0]]), atol=0.005, rtol=0)


def test_what_cannot_be_measured_is_said():
    features, labels, domains = samples(0, ["normal"])
    with pytest.raises(ValueError, match="variation is undefined"):
        measure(features, labels, 0 * domains)
    with pytest.raises(ValueError, match="NaN or infinite"):
        measure(features / 0, labels, domains)
    with pytest.raises(ValueError, match="shapes"):
        measure(features[:, 0], labels, domains)


def shifted(sizes, gap, kind="normal", width=256):
    """Every class of the first domain lies `gap` from the other domains'."""
    labels, domains = (np.repeat(index.ravel(), sizes.ravel()) for index in np.indices(sizes.shape))
    random = np.random.default_rng(0)
    columns = [
        FEATURES[kind](random, random.normal(size=len(sizes))[labels] + gap * (domains == 0)) for _ in range(width)
    ]
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32), torch.tensor(labels), torch.tensor(domains)


CELLS = {"even": np.full((65, 3), 12), "uneven": np.random.default_rng(0).integers(0, 21, (65, 3))}


@pytest.mark.parametrize("kind", ["normal", "relu"])
@pytest.mark.parametrize("sizes", CELLS.values(), ids=CELLS)
def test_identical_domains_have_no_corrected_variation_however_small_the_cells(sizes, kind):
    measures = measure(*shifted(sizes, 0, kind))
    assert measures.variation.mean() > 0.4
    assert measures.corrected.mean().item() == pytest.approx(0, abs=0.06)


@pytest.mark.parametrize("distance", ["l2", "symmetric_kl"])
def test_the_other_distances_are_corrected_too(distance):
    alike, apart = (measure(*shifted(np.full((7, 3), 12), gap), distance=distance) for gap in (0, 2))
    assert abs(alike.corrected.mean()) < 0.1 * alike.variation.mean() < apart.corrected.mean()


@pytest.mark.parametrize("gap", [0.5, 1, 2, 8])
@pytest.mark.parametrize("sizes", [CELLS["even"], np.full((7, 3), 70)], ids=["small", "medium"])
def test_corrected_variation_recovers_a_known_shift(sizes, gap):
    corrected = measure(*shifted(sizes, gap, width=128)).corrected
    assert corrected.mean().item() == pytest.approx(2 * norm.cdf(gap / 2) - 1, abs=0.09)


def test_measuring_repeats_itself_and_draws_none_of_the_callers_random_numbers():
    arguments, state = samples(0, ["normal", "relu"]), torch.get_rng_state()
    assert torch.equal(measure(*arguments).stacked(), measure(*arguments).stacked())
    assert torch.equal(torch.get_rng_state(), state)


def test_an_even_number_of_classes_counts_each_pair_once():
    np.testing.assert_allclose(*both_ways(*shifted(np.full((4, 2), 5), 1, width=3)), atol=0.005)


@pytest.mark.parametrize("n_classes", [101, 400])
def test_a_sample_of_class_pairs_stays_close_to_all_of_them(n_classes, monkeypatch):
    random = np.random.default_rng(0)
    sizes = random.integers(0, 7, (n_classes, 3))
    sizes[: n_classes // 4, 1:], sizes[-n_classes // 4 :, 0] = 0, 0  # Classes that share no domain.
    labels, domains = (np.repeat(index.ravel(), sizes.ravel()) for index in np.indices(sizes.shape))
    means = [*2 * random.normal(size=(8, n_classes)), *(8.0 * (np.arange(n_classes) % n == 0) for n in (2, 3, 50))]
    means.append(np.linspace(0, 9, n_classes))
    features = torch.tensor(np.stack([random.normal(mean[labels]) for mean in means], axis=1))
    arguments = features, torch.tensor(labels), torch.tensor(domains)
    sampled = [measure(column[:, None], *arguments[1:], 0.7).informativeness for column in features.T]
    monkeypatch.setattr(pairs, "MAX_EXACT_CLASSES", n_classes)
    torch.testing.assert_close(torch.cat(sampled), measure(*arguments, 0.7).informativeness, atol=0.003, rtol=0)
