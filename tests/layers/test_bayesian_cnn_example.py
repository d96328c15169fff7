import re
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def main(example):
    return example("bayesian_cnn").main


def test_it_tells_dark_colour_images_from_light_ones(main, capsys):
    light = np.arange(60) % 2
    images = np.random.default_rng(0).integers(100, size=(60, 5, 6, 3)).T + 120 * light
    np.savez("data.npz", images=images.T.astype("uint8"), labels=np.array(["dark", "light"])[light])
    main(["data.npz", "--steps", "30"])
    assert re.search(r"Bayesian: accuracy (\S+),", capsys.readouterr().out)[1] == "1.000"
    assert Path("output/bayesian_cnn_calibration.png").exists()


@pytest.mark.parametrize("name", ["array.npy", "unlabelled.npz", "text.npz"])
def test_other_files_are_refused(main, name):
    np.save("array.npy", np.ones(3))
    np.savez("unlabelled.npz", images=np.ones(3))
    Path("text.npz").write_text("a,b")
    with pytest.raises(ValueError, match=r"numpy\.savez"):
        main([name])
