"""Print and draw the exact marginals of a Bayesian network, given evidence."""

from pathlib import Path

import files
import report

from pyro_models.bayesian_network import BayesianNetwork


def commute() -> BayesianNetwork:
    """A small network with made-up probabilities."""
    states = ["no", "yes"]
    network = BayesianNetwork().add("rain", states, [0.7, 0.3]).add("strike", states, [0.95, 0.05])
    jam = [[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.1, 0.9]]]
    network.add("jam", states, jam, ["rain", "strike"])
    return network.add("late", states, [[0.95, 0.05], [0.4, 0.6]], "jam")


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a BIF or XMLBIF file (default: a built-in network)")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--evidence", nargs=2, action="append", metavar=("VARIABLE", "STATE"))
    given.add_argument("--rows", type=Path, help="a CSV file of evidence, one case a row")
    parser.add_argument("--variables", nargs="+", help="the variables to show (default: all)")
    options = parser.parse_args(arguments)
    network = BayesianNetwork.read(options.data) if options.data else commute()
    if options.rows:
        rows = files.read_table(options.rows).rename_axis("line")
        print(network.query(options.variables, rows).to_string())
        return
    evidence = dict(options.evidence or [])
    if len(evidence) < len(options.evidence or []):
        raise ValueError("A variable is given twice in --evidence. Give it once.")
    for name, marginal in network.query(options.variables, evidence).items():
        print(f"{name}:", ", ".join(f"{state} {p:.4g}" for state, p in marginal.items()))
    figure = network.draw(evidence=evidence, variables=options.variables)
    report.save(figure, options.output / "network.png")


if __name__ == "__main__":
    report.run(main)
