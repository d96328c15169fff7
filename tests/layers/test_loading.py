import torch

import inference
from pyro_models import layers


def test_an_exact_process_loads_with_the_data_that_it_was_conditioned_on(tmp_path):
    x = torch.linspace(-2, 2, 12)
    trained, fresh = layers.GaussianProcess(1), layers.GaussianProcess(1)
    trained.condition(x, x.sin())
    fit = inference.fit(trained.model, trained.guide, x, x.sin(), steps=3, progress=False)
    fit.save(tmp_path / "fit.safetensors")
    inference.load(tmp_path / "fit.safetensors", fresh.model, fresh.guide)
    torch.testing.assert_close(fresh.predict(x + 0.1).mean, trained.predict(x + 0.1).mean)
