import re
from pathlib import Path

import numpy as np
import pytest


def test_the_convolutional_vae_learns_a_repeated_image(example, capsys):
    np.save("images.npy", np.tile(np.arange(20).reshape(5, 4) % 4, (30, 1, 1)))
    example("convolutional_vae").main(["images.npy", "--steps", "100"])
    bits = float(re.search(r"(\S+) bits", capsys.readouterr().out)[1])
    assert 0 < bits < 0.5  # guessing among the four levels costs 2
    assert Path("output/convolutional_vae.png").exists()
    np.save("grey.npy", np.full((3, 4, 4), 0.5))
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        example("convolutional_vae").main(["grey.npy"])


@pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")
def test_the_network_under_nuts_recovers_the_noise(example, capsys):
    example("network_nuts").main(["--draws", "100", "--steps", "10"])
    noise = float(re.search(r"NUTS: noise sd (\S+)", capsys.readouterr().out)[1])
    assert noise == pytest.approx(1.5, abs=0.4)  # three standard errors with 70 rows
    assert Path("output/network_nuts.png").exists()
