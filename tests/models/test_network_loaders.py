import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
)

from pyro_models import BayesianNeuralNetwork, layers


@pytest.fixture
def problem():
    torch.manual_seed(0)
    x = 1000 + 50 * torch.randn(60, 1)
    return BayesianNeuralNetwork(layers.LinearFlipout(1, 1)), x, 0.2 * x[:, 0] + torch.randn(60)


def loader(*tensors, size=20, **options):
    return DataLoader(TensorDataset(*tensors), size, **options)


def test_a_loader_trains_on_the_scale_of_all_its_rows(problem):
    bnn, x, y = problem
    state = torch.get_rng_state()
    bnn.fit(loader(x, y, shuffle=True), steps=200, lr=0.03, seed=0, progress=False)
    assert torch.equal(torch.get_rng_state(), state)
    expected = torch.stack([x.mean(0), x.std(0, correction=0)])
    torch.testing.assert_close(bnn.x_scaling.moments.data, expected)
    assert bnn.predict([[950.0], [1050.0]]).mean.tolist() == pytest.approx([190, 210], abs=2)


def test_a_loader_predicts_and_scores_as_its_arrays_do(problem):
    bnn, x, y = problem
    bnn.standardize(x, y)
    draws = {"net.weight": torch.randn(3, 1, 1), "net.bias": torch.randn(3, 1)}
    draws["noise"] = torch.ones(3)
    for rows in (loader(x, y, size=25), loader(x), DataLoader(x, 25)):
        torch.testing.assert_close(bnn.predict(rows, draws), bnn.predict(x, draws))
    scores = bnn.log_predictive(loader(x, y, size=25), posterior=draws)
    torch.testing.assert_close(scores, bnn.log_predictive(x, y, draws))


def test_unusable_loaders_are_refused(problem):
    bnn, x, y = problem
    for call, message in [
        (lambda: bnn.fit(x), "needs the targets"),
        (lambda: bnn.fit(loader(x)), "pairs of tensors"),
        (lambda: bnn.fit(loader(x), y), "leave out y"),
        (lambda: bnn.predict(loader(x[:0])), "no batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_batches_of_unequal_shape_and_level_are_measured_as_one():
    torch.manual_seed(0)
    rows = [(10 * length + torch.randn(1, length), torch.tensor(0.1)) for length in (3, 9, 5)]
    net = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), layers.LinearFlipout(1, 1))
    bnn = BayesianNeuralNetwork(net)
    bnn.standardize(DataLoader(rows))
    x = torch.cat([row[0] for row, _ in rows]).numpy()
    assert bnn.x_scaling.moments.tolist() == pytest.approx([x.mean(), x.std()])
    assert bnn.y_scaling.moments.tolist() == pytest.approx([0.1, 1])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_results_need_every_row_in_order(problem):
    bnn, x, y = problem
    rows = TensorDataset(x, y)
    for kept in (DataLoader(rows, 20, drop_last=True), DataLoader(Stream(rows), 25)):
        assert bnn.predict(kept, draws=1).mean.shape == (60,)
    for changed in [
        DataLoader(rows, 25, shuffle=True),
        DataLoader(rows, 25, drop_last=True),
        DataLoader(rows, 25, sampler=DistributedSampler(rows, 1, 0)),
        DataLoader(rows, None, sampler=BatchSampler(RandomSampler(rows), 25, False)),
        DataLoader(Stream(rows), 25, drop_last=True),
        DataLoader(Stream(rows), 25, num_workers=2),
    ]:
        for method in (bnn.predict, bnn.log_predictive):
            with pytest.raises(ValueError, match="reorders, repeats or drops"):
                method(changed)


def test_a_second_conversion_is_refused():
    with pytest.raises(ValueError, match="Bayesian already"):
        layers.bayesianize(layers.bayesianize(nn.Linear(2, 2)))


def test_saving_into_a_missing_folder_names_it(problem, tmp_path):
    bnn, x, y = problem
    with pytest.raises(FileNotFoundError, match=r"create the folder .*absent first"):
        bnn.fit(x, y, steps=1).save(tmp_path / "absent" / "fit.safetensors")
