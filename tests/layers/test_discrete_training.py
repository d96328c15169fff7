import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import one_hot

import inference
from benchmarks.discrete_flows import Sequences

SPACE = torch.cartesian_prod(*[torch.arange(4)] * 3)


def share_of_gap_closed(kind, train):
    torch.manual_seed(0)
    truth = torch.distributions.Dirichlet(torch.ones(64)).sample()
    model = Sequences(kind, 3, 4)
    train(model, SPACE[torch.multinomial(truth, 50_000, replacement=True)])
    marginals = torch.einsum("n,ndk->dk", truth, one_hot(SPACE).float())
    factorised, entropy = torch.special.entr(marginals).sum(), torch.special.entr(truth).sum()
    return (factorised + truth @ model.log_prob(SPACE)) / (factorised - entropy)


def by_hand(model, data):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(500):
        x = one_hot(data[torch.randint(len(data), (256,))], 4)
        optimizer.zero_grad()
        (-model.base.log_prob(model.flow.reverse(x)).mean()).backward()
        optimizer.step()


def by_fit(model, data):
    inference.fit(model.model, None, data, steps=500, batch_size=256, progress=False)


@pytest.mark.parametrize("train", [by_hand, by_fit])
@pytest.mark.parametrize("kind", ["autoregressive", "bipartite"])
def test_training_closes_most_of_the_gap(kind, train):
    assert 0.5 < share_of_gap_closed(kind, train) <= 1


@pytest.fixture
def script(example):
    return example("discrete_flow")


def test_the_example_learns_a_repeating_text(script, capsys):
    Path("text.txt").write_text("café!\n" * 200, encoding="utf-8-sig", newline="\r\n")
    script.main(["text.txt", "--length", "5", "--hidden", "32", "--steps", "300"])
    printed = capsys.readouterr().out
    alone, flow = map(float, re.search(r"characters (\S+), flow (\S+)", printed).groups())
    assert "of 6 kinds" in printed and alone == pytest.approx(2.585, abs=0.01) and flow < 1.5


def test_the_example_handles_short_wide_and_absent_texts(script):
    Path("short.txt").write_text("Too short.")
    with pytest.raises(ValueError, match="holds 10 characters"):
        script.main(["short.txt"])
    codes, alphabet = script.encode("aa" + "".join(map(chr, range(0x4E00, 0x4F00))))
    assert len(alphabet) == 128 == codes.max() + 1 and alphabet[codes[0]] == "a"
    assert len(script.read_characters(None, 1)) > 100_000
