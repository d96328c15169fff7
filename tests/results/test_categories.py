"""The codes of a pandas category keep their meaning from training to prediction."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import inference

pytestmark = pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")
LEVELS = {"Fife": 20.0, "Ayr": 0.0, "Cork": 10.0}
TOWN = pd.Series(list(LEVELS) * 10, dtype="category")
Y = TOWN.map(LEVELS).astype(float)
OPTIONS = {"seed": 0, "progress": False}


def model(town, y=None, towns=3):
    with pyro.plate("town", towns):
        effect = pyro.sample("effect", dist.Normal(0.0, 30.0))
    with pyro.plate("data", len(town)):
        pyro.sample("y", dist.Normal(effect[town], 1.0), obs=y)


@pytest.fixture(scope="module")
def fit():
    return inference.fit(model, None, TOWN, Y, **OPTIONS)


@pytest.fixture(scope="module", params=["nuts", "fit", "loaded fit"])
def post(request, fit, tmp_path_factory):
    folder, coords = tmp_path_factory.mktemp("saved"), {"town": TOWN.cat.categories}
    if request.param == "nuts":
        result = inference.sample(model, TOWN, Y, draws=200, chains=2, coords=coords, **OPTIONS)
    elif request.param == "fit":
        result = fit.sample(coords=coords, seed=0)
    else:
        fit.save(folder / "fit")
        result = inference.load(folder / "fit", model).sample(TOWN, Y, coords=coords, seed=0)
    result.to_netcdf(folder / "result.nc")
    return az.from_netcdf(folder / "result.nc")


def test_effects_carry_their_labels(post):
    means = post.posterior["effect"].mean(("chain", "draw"))
    assert means.sel(town=list(LEVELS)).values == pytest.approx(list(LEVELS.values()), abs=0.3)


@pytest.mark.parametrize("labels", [["Fife"], ["Ayr", "Cork", "York"]])
def test_codes_with_another_meaning_are_refused(post, labels):
    town = pd.Series(labels, dtype="category")
    with pytest.raises(inference.ModelError, match=f"argument 'town', '{labels[-1]}' has code"):
        inference.predict(model, post, town)
    with pytest.raises(inference.ModelError, match="in training"):
        inference.log_likelihood(model, post, kwargs={"town": town, "y": np.zeros(len(town))})


def test_a_column_keeps_its_codes_under_another_name(post):
    def forecast(place):
        model(place)

    place = pd.Series(["Fife"], dtype="category")
    with pytest.raises(inference.ModelError, match="argument 'place', 'Fife' has code"):
        inference.predict(forecast, post, place)
    drawn = inference.predict(forecast, post, place.astype(TOWN.dtype), seed=0)
    assert drawn.posterior_predictive["y"].mean().item() == pytest.approx(20, abs=0.5)


def test_the_remedies_work(post):
    known = pd.Series(["Fife"], dtype="category").astype(TOWN.dtype)
    drawn = inference.predict(model, post, known, seed=0).posterior_predictive["y"]
    assert drawn.mean() == pytest.approx(20, abs=0.4)
    new = pd.Categorical(["York"])
    fresh = inference.predict(model, post, new, None, 1, resample=["effect"], seed=0)
    assert fresh.posterior_predictive["y"].std() == pytest.approx(30, rel=0.15)


def test_unused_categories_may_differ(post):
    town = pd.Categorical(["Ayr"], ["Ayr", "York"])
    drawn = inference.predict(model, post, town, seed=0).posterior_predictive["y"]
    assert drawn.mean() == pytest.approx(0, abs=0.4)


def test_a_fit_refuses_recoded_arguments(fit):
    with pytest.raises(inference.ModelError, match="in training"):
        fit.sample(TOWN.cat.reorder_categories(list(LEVELS)), Y)


def test_labels_in_order_of_appearance_are_refused(fit):
    coords = {"town": TOWN.unique()}
    for call in (inference.sample, inference.prior_predictive):
        with pytest.raises(inference.ModelError, match="another order"):
            call(model, TOWN, Y, coords=coords)
    with pytest.raises(inference.ModelError, match="another order"):
        fit.sample(coords=coords)


def test_a_column_labels_its_own_rows():
    prior = inference.prior_predictive(model, TOWN[:3], Y[:3], coords={"data": TOWN[:3]})
    assert list(prior.prior_predictive["data"].values) == list(LEVELS)
