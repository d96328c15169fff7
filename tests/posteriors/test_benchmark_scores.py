"""The benchmark's arithmetic: shortened rivals are scored fairly, and targets need every run."""

import pytest

from benchmarks.engines import FULL_PLAN
from benchmarks.nuts import plans, report
from benchmarks.posteriors import NAMES


def result(ess, seconds, plan=FULL_PLAN, error=0.5):
    run = {
        "seed": 1,
        "plan": list(plan),
        "ess": ess,
        "sampling_seconds": seconds,
        "call_seconds": seconds,
        "setup_seconds": 10,
        "error": error,
        "worst": "mean of mu",
        "remark": "",
        "versions": {},
    }
    return {"runs": [run], "failure": "", "seeds": 1, "cap": 60, "first_run_seconds": None}


@pytest.mark.parametrize(("plan", "seconds"), [((2, 1000), 4), ((2, 100), 0.4), ((1, 300), 1.2)])
def test_an_equally_fast_short_run_scores_as_the_full_one(plan, seconds):
    ess = 0.5 * plan[0] * plan[1]
    scores = report.score_model({"stan": result(ess, seconds, plan)}, cores=2)
    assert scores["stan"] == (pytest.approx(2000 / 8), pytest.approx(10 + 8), "*")


def test_a_short_run_that_never_mixed_is_credited_with_a_peers_ess():
    results = {"ours": result(4000, 1), "numpyro": result(1000, 5), "stan": result(2, 1, (2, 100))}
    scores = report.score_model(results, cores=2)
    assert scores["stan"].ess_per_second == pytest.approx(1000 / 20)
    assert report.speed_ratio(scores, plans.PEERS) == pytest.approx(4000 / 200)


def test_a_verdict_needs_all_peers_and_shows_our_misses():
    def verdict(results):
        lines = report.render(results, cores=2).splitlines()
        return next(line for line in lines if "best peer, least" in line).split("|")[-2].strip()

    peers = {peer: result(1000, 5) for peer in plans.PEERS}
    results = {name: {"ours": result(1000, 1), **peers} for name in NAMES}
    assert verdict(results) == "met"
    results["irt"]["ours"] = result(1000, 4.5)
    assert verdict(results) == "missed"
    results["irt"]["ours"] = result(1000, 1, error=2)
    assert verdict(results) == "met, but ours missed a reference"
    del results["irt"]["stan"]
    assert verdict(results) == "incomplete"
