from pathlib import Path

import pytest


@pytest.fixture
def script(example):
    return example("bayesian_network")


def test_marginals_are_printed_and_drawn(script, capsys):
    script.main(["--evidence", "jam", "yes", "--output", "out"])
    rain, dry = 0.3 * (0.95 * 0.4 + 0.05 * 0.9), 0.7 * (0.95 * 0.1 + 0.05 * 0.7)
    assert f"yes {rain / (rain + dry):.4g}" in capsys.readouterr().out
    assert Path("out/network.png").read_bytes().startswith(b"\x89PNG")


def test_rows_are_answered_from_files(script, capsys):
    script.commute().write("commute.bif")
    Path("rows.csv").write_bytes(b"\xef\xbb\xbfrain;jam\r\nno;yes\r\n;no\r\n")
    script.main(["commute.bif", "--rows", "rows.csv", "--variables", "late"])
    rows = [list(map(float, line.split())) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [[2, 0.4, 0.6], [3, 0.95, 0.05]]


def test_a_variable_given_twice_is_refused(script):
    with pytest.raises(ValueError, match="twice"):
        script.main(["--evidence", "jam", "yes", "--evidence", "jam", "no"])
