from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def co2(example):
    return example("co2")


def sales(years):
    return 500 + 20 * (years - 2010) + 30 * np.sin(2 * np.pi * years)


def test_forecasts_a_shuffled_series_of_dates(co2):
    values = sales(2010 + np.arange(96) / 12) + np.random.default_rng(0).normal(size=96)
    table = pd.DataFrame({"Date": pd.date_range("2010", periods=96, freq="MS"), "sales": values})
    table.sample(frac=1, random_state=0).to_csv("series.csv", index=False)
    co2.main(["series.csv", "--time", "date", "--value", "sales", "--horizon", "1"])
    forecast = pd.read_csv("output/forecast.csv")
    assert (forecast["mean"] - sales(forecast.time)).abs().max() < 4
    assert Path("output/forecast.png").stat().st_size


def test_says_what_to_pass(co2, monkeypatch):
    monkeypatch.setattr(co2, "MAUNA_LOA", Path("absent.csv"))
    with pytest.raises(ValueError, match="Pass a CSV file"):
        co2.main([])
    pd.DataFrame({"time": range(30), "value": range(30)}).to_csv("steps.csv", index=False)
    with pytest.raises(ValueError, match="--period 0"):
        co2.main(["steps.csv"])
