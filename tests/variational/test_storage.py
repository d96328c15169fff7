import subprocess
import sys
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributions import constraints

import inference
from inference import ModelError

fit = partial(inference.fit, progress=False, seed=0, steps=5)
X = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))


class Autoencoder(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1)
        )
        self.decoder = nn.Linear(1, 2)

    def model(self, x):
        pyro.module("decoder", self.decoder)
        bounds = constraints.interval(torch.tensor(0.1), 3.0)
        noise = pyro.param("noise", torch.tensor(1.0), constraint=bounds)
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(1), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), noise).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(self.encoder(x), 0.1).to_event(1))


def test_modules_train_in_place_and_load_at_once_with_their_buffers(tmp_path):
    trained, fresh = Autoencoder(), Autoencoder()
    start = trained.decoder.weight.clone()
    result = fit(trained.model, trained.guide, X, batch_size=10)
    assert (trained.decoder.weight != start).all()
    result.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", fresh.model, fresh.guide)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.params, result.params, rtol=0, atol=0)
    draws = [one.sample(X[:5], draws=2, seed=0).posterior["z"] for one in (result, loaded)]
    np.testing.assert_array_equal(*draws)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_a_module_that_cannot_be_found_loads_on_its_first_run(tmp_path):
    def programs():
        hidden = {"net": nn.Linear(2, 2)}

        def model(x):
            mean = pyro.deterministic("mean", pyro.module("net", hidden["net"])(x))
            pyro.sample("x", dist.Normal(mean, 1.0).to_event(2), obs=x)

        return model, None

    result = fit(*programs(), X)
    result.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", *programs())
    np.testing.assert_array_equal(
        *(f.sample(X, draws=1).posterior["mean"] for f in (result, loaded))
    )


def test_loads_in_a_fresh_process(tmp_path):
    script = """
import sys, torch, pyro, pyro.distributions as dist, inference
from pyro.infer.autoguide import AutoNormal
def model():
    pyro.sample("z", dist.LogNormal(3.0, 1.0))
"""
    names = {}
    exec(script, names)
    result = fit(names["model"], names["AutoNormal"](names["model"]))
    result.save(tmp_path / "fit")
    script += """
guide = AutoNormal(model)
with inference.load(sys.argv[1], model, guide).scope():
    guide()
    print(guide.median()["z"].item())
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "fit"])
    assert float(output) == pytest.approx(result.params["AutoNormal.locs.z"].exp().item())


def test_other_programs_are_refused(tmp_path):
    trained, wider = Autoencoder(), Autoencoder(width=4)
    fit(trained.model, trained.guide, X).save(tmp_path / "fit")
    start = wider.decoder.weight.clone()
    with pytest.raises(ModelError, match="has shape"):
        inference.load(tmp_path / "fit", wider.model, wider.guide)
    assert torch.equal(wider.decoder.weight, start)

    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(pyro.param("other", torch.zeros(1)), 1.0).to_event(1))

    with pytest.raises(ModelError, match="no value for the parameters"):
        inference.load(tmp_path / "fit", trained.model, guide).sample(X)


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    net, path = Autoencoder(), tmp_path / "fit"
    fit(net.model, net.guide, X).save(path)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="damaged"):
        inference.load(path, net.model, net.guide)
    for header, message in [
        ({}, "not written by fit"),
        ({"format": "pyro-models fit", "version": "2"}, "format version 2"),
    ]:
        save_file({"a": X}, path, metadata=header)
        with pytest.raises(ValueError, match=message):
            inference.load(path, net.model, net.guide)
