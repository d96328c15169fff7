import copy
import tracemalloc

import numpy as np
import pyro
import pytest
import scipy.sparse
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_feasible
from scipy import stats

import inference
from pyro_models import DeepExponentialFamily, condition, tape
from pyro_models.counts import as_counts
from pyro_models.deep_exponential_family import start

TOPICS = np.kron(np.eye(3), np.full(5, 0.2))  # three topics of five terms each


def corpus(documents, words=40, seed=0):
    """Document d is about topic d % 3."""
    return np.random.default_rng(seed).poisson(words * TOPICS[np.arange(documents) % 3])


def assert_recovers_topics(topics):
    assert ((topics.numpy() @ (TOPICS.T > 0)).max(0) > 0.9).all()


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model = DeepExponentialFamily(15, [4, 2])
    return model, model.fit(corpus(60), steps=300, seed=0, progress=False)


@pytest.mark.parametrize("units", [[3], [4, 3, 2]])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_matrix])
def test_log_joint_matches_scipy(units, form):
    rng, sizes = np.random.default_rng(0), [3000, *units]
    counts = rng.poisson(0.1, (6, 3000))
    w = [rng.gamma(2, size=(size, below)) for size, below in zip(units, sizes, strict=False)]
    z = [rng.gamma(2, size=(6, size)) for size in units]
    expected = sum(stats.gamma(0.1, scale=1 / 0.3).logpdf(weights).sum() for weights in w)
    expected += stats.gamma(0.1, scale=10).logpdf(z[-1]).sum()
    for below, above, weights in zip(z, z[1:], w[1:], strict=False):
        expected += stats.gamma(0.5, scale=above @ weights / 0.5).logpdf(below).sum()
    expected += stats.poisson(z[0] @ w[0]).logpmf(counts).sum()

    model = DeepExponentialFamily(3000, units, shape=0.5).double()
    values = {f"w{i}": torch.tensor(value) for i, value in enumerate(w)}
    values |= {f"z{i}": torch.tensor(value) for i, value in enumerate(z)}
    with tape() as sites, condition(**values):
        model.model(form(counts))
    assert sites.trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-10)
    log_joint = inference.make_log_joint_fn(model.model)
    assert log_joint(form(counts), **values).item() == pytest.approx(expected, rel=1e-10)


def test_recovers_topics_and_names_their_words(fitted):
    model, _ = fitted
    assert_recovers_topics(model.topics())
    vocabulary = [f"{letter}{index}" for letter in "abc" for index in range(5)]
    words = model.top_words(vocabulary, 5)
    assert all(vocabulary[start : start + 5] in map(sorted, words) for start in (0, 5, 10))
    assert model.top_words(dict(reversed([*zip(vocabulary, range(15), strict=True)])), 5) == words
    assert not list(pyro.get_param_store())


def test_summaries_take_any_posterior(fitted):
    model, fit = fitted
    posterior = fit.sample(corpus(60), draws=300, keep=["w0", "w1"], seed=0)
    assert_recovers_topics(model.topics(posterior))
    draws = {"w0": np.ones((1, 4, 15)) * [[1], [1], [2], [4]], "w1": np.ones((1, 2, 4))}
    assert np.allclose(model.subtopics(draws), np.array([1, 1, 2, 4]) / 8)
    with pytest.raises(ValueError, match="draws of 'w0'"):
        model.topics({"z0": 0})
    with pytest.raises(ValueError, match="Fit the model first"):
        DeepExponentialFamily(15, [4]).topics()


def test_held_out_documents(fitted):
    model, _ = fitted
    before = copy.deepcopy(model.state_dict())
    seen, scored = corpus(9, 20, seed=1), scipy.sparse.csr_array(corpus(9, seed=2))
    assert 4.8 < model.perplexity(seen, scored, seed=0) < 5.6  # five words a topic
    flat = {"w0": np.ones((4, 15)), "w1": np.ones((2, 4))}
    assert model.perplexity(seen, scored, flat, steps=2) == pytest.approx(15, rel=1e-5)
    words = model.transform(seen, seed=0) @ model.topics()
    assert ((words.numpy() * (TOPICS[np.arange(9) % 3] > 0)).sum(1) > 0.9).all()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_minibatches_keep_one_row_of_parameters_a_document():
    model = DeepExponentialFamily(15, [4, 2])
    model.fit(scipy.sparse.csr_array(corpus(60)), steps=400, batch_size=25, seed=0, progress=False)
    assert_recovers_topics(model.topics())
    rates = model.document_guide.factors[0].mean @ model.weight_guide[0].mean
    assert (rates.detach().numpy() @ TOPICS.T).argmax(1).tolist() == [0, 1, 2] * 20


@pytest.mark.parametrize("units, words, error", [([4, 1, 1], 40, 0.35), ([4, 2], 1e6, 0.03)])
def test_narrow_upper_layers_and_large_counts_train_stably(units, words, error):
    model, counts = DeepExponentialFamily(15, units), corpus(30, words)
    model.fit(counts, steps=900, seed=0, progress=False)
    rates = model.document_guide.factors[0].mean @ model.weight_guide[0].mean
    assert np.abs(rates.detach().numpy() - counts).sum() < error * counts.sum()


def test_fits_with_an_automatic_guide():
    model, counts = DeepExponentialFamily(15, [5, 2]), scipy.sparse.csr_array(corpus(30))
    fit = inference.fit(model.model, None, counts, seed=0, progress=False)
    assert_recovers_topics(model.topics(fit.sample(counts, draws=30, seed=0)))


def test_the_dense_matrix_is_never_built():
    size = 200_000  # 160 GB if dense
    counts = scipy.sparse.eye_array(size, format="csr")
    model = DeepExponentialFamily(size, [2])
    tracemalloc.start()
    fit = model.fit(counts, steps=2, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(fit.losses).all() and peak < 2e8


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, torch.tensor])
@pytest.mark.parametrize("bad", [1.5, -1, np.nan, np.inf])
def test_bad_counts_are_refused_by_entry(form, bad):
    counts = corpus(6).astype(float)
    counts[2, 0] = bad
    with pytest.raises(ValueError, match=rf"'x' has the value {bad:g} at index \(2, 0\)"):
        DeepExponentialFamily(15, [3]).fit(form(counts))


def test_repeated_sparse_entries_are_one_count():
    repeated = scipy.sparse.csr_array(([1, 2], [4, 4], [0, 2]), shape=(1, 20_000))
    with tape() as sites:
        DeepExponentialFamily(20_000, [2]).model(repeated)
    assert sites["x"].value.values().tolist() == [3] and repeated.nnz == 2


@pytest.mark.parametrize("units", [[], [0], 5, [2.5]])
def test_bad_sizes_are_refused(units):
    with pytest.raises(ValueError, match="units"):
        DeepExponentialFamily(15, units)


def test_other_documents_need_a_new_fit(fitted):
    model = copy.deepcopy(fitted[0]).double()
    with pytest.raises(ValueError, match="60 documents, but got 9"):
        model.guide(corpus(9))
    model.fit(corpus(9), steps=2, lr=0.01, progress=False)
    assert model.topics().dtype == torch.float64
    assert_recovers_topics(model.topics())


def test_a_copy_trains_alone_and_in_float64(fitted):
    model, before = fitted[0], fitted[0].topics()
    twin = copy.deepcopy(model).double()
    torch.testing.assert_close(twin.topics().float(), before)
    twin.fit(corpus(60), steps=2, progress=False)
    assert twin.topics().dtype == torch.float64 and not torch.equal(twin.topics().float(), before)
    assert torch.equal(model.topics(), before)


def test_state_loads_into_a_new_model(fitted, tmp_path):
    model, fit = fitted
    fit.save(tmp_path / "fit")
    first, second = DeepExponentialFamily(15, [4, 2]), DeepExponentialFamily(15, [4, 2])
    first.load_state_dict(model.state_dict())
    torch.testing.assert_close(first.state_dict(), model.state_dict())
    inference.load(tmp_path / "fit", second.model, second.guide)
    assert torch.equal(second.topics(), model.topics())
    with tape():
        second.guide(corpus(60))


@pytest.mark.parametrize(
    "objective, automatic", [(TraceMeanField_ELBO, False), (Trace_ELBO, False), (Trace_ELBO, True)]
)
def test_trains_under_stock_svi(objective, automatic):
    model, counts = DeepExponentialFamily(15, [5, 2]), scipy.sparse.csr_array(corpus(30))
    guide = AutoNormal(model.model, init_loc_fn=init_to_feasible) if automatic else model.guide
    svi = SVI(
        model.model,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.2 if automatic else 0.05, "lrd": 0.995}),
        objective(),
    )
    for _ in range(250):
        svi.step(counts)
    draws = Predictive(model.model, guide=guide, num_samples=30, return_sites=["w0"])(counts)
    assert_recovers_topics(model.topics(draws))


def test_vectorised_particles_and_predictions():
    model = DeepExponentialFamily(15, [4, 2])
    objective = TraceMeanField_ELBO(5, max_plate_nesting=1, vectorize_particles=True)
    assert np.isfinite(objective.loss(model.model, model.guide, corpus(6)))
    assert Predictive(model.model, num_samples=3, parallel=True)(rows=6)["x"].shape == (3, 6, 15)


def test_deep_prior_draws_are_finite():
    prior = inference.prior_predictive(
        DeepExponentialFamily(15, [2, 1, 1]).model, corpus(6), draws=50
    )
    assert np.isfinite(prior.prior_predictive["x"]).all()
    assert prior.prior_predictive["x"].shape == (1, 50, 6, 15)


def test_a_seed_fixes_transform_and_leaves_the_global_stream_alone():
    model, counts = DeepExponentialFamily(3, [2]), [[5, 1, 0], [0, 2, 7]]
    model.fit(counts, steps=2)
    state = torch.get_rng_state()
    shares = model.transform(counts, steps=3, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(model.transform(counts, steps=3, seed=0), shares)


def test_text_in_place_of_counts_is_refused():
    with pytest.raises(ValueError, match="CountVectorizer"):
        DeepExponentialFamily(3, [2]).fit(["rain and wind"])


@pytest.mark.parametrize("units", [[3], [3, 2], [3, 2, 2]])
@pytest.mark.parametrize("shape", [0.1, 2.0])
def test_new_documents_start_at_the_mode_of_log_activations(units, shape, monkeypatch):
    monkeypatch.setattr(start, "_SWEEPS", 2000)
    model = DeepExponentialFamily(4, units, shape).double()
    weights = [torch.rand_like(factor.mean) + 0.1 for factor in model.weight_guide]
    counts = torch.tensor([[0, 0, 0, 0], [9, 0, 2, 1], [0, 40, 3, 0]], dtype=torch.float64)
    sparse = as_counts(scipy.sparse.csr_array(counts.numpy()), 4, counts)
    means, _ = start.rough_posterior(sparse, weights, shape, (0.1, 0.1))
    logs = [mean.log().requires_grad_() for mean in means]
    values = {f"w{layer}": value for layer, value in enumerate(weights)}
    values |= {f"z{layer}": log.exp() for layer, log in enumerate(logs)}
    trace = pyro.poutine.trace(pyro.condition(model.model, values)).get_trace(counts)
    (trace.log_prob_sum() + sum(log.sum() for log in logs)).backward()
    assert max(log.grad.abs().max() for log in logs) < 1e-4
