"""How each library is asked. Every answer is `{variable: [probability of each state]}`."""

import warnings


class Ours:
    def __init__(self, path: str) -> None:
        from pyro_models import BayesianNetwork

        self.network = BayesianNetwork.read(path)

    def marginals(self, targets: list[str], evidence: dict) -> dict:
        return {n: list(p.values()) for n, p in self.network.query(targets, evidence).items()}

    def batch(self, target: str, table) -> list:
        return self.network.query(target, table).to_numpy()


class Pgmpy:
    def __init__(self, path: str) -> None:
        warnings.simplefilter("ignore")
        from pgmpy.readwrite import BIFReader

        self.network, self.engine = BIFReader(path).get_model(), None

    def marginals(self, targets: list[str], evidence: dict) -> dict:
        from pgmpy.inference import VariableElimination

        self.engine = self.engine or VariableElimination(self.network)
        return {
            name: self.engine.query([name], evidence, show_progress=False).values.tolist()
            for name in targets
        }


class LazyPropagation:
    kind = "LazyPropagation"

    def __init__(self, path: str) -> None:
        import pyagrum

        self.network, self.engine = pyagrum.loadBN(path), None

    def marginals(self, targets: list[str], evidence: dict) -> dict:
        import pyagrum

        self.engine = self.engine or getattr(pyagrum, self.kind)(self.network)
        self.engine.setEvidence(evidence)
        self.engine.setTargets(set(targets))
        return {name: self.engine.posterior(name).tolist() for name in targets}

    def batch(self, target: str, table) -> list:
        self.engine.eraseAllEvidence()
        self.engine.setTargets({target})
        answers = []
        for row in table.to_dict("records"):
            self.engine.updateEvidence(row)  # keeps the junction tree, unlike setEvidence
            answers.append(self.engine.posterior(target).tolist())
        return answers


class Elimination(LazyPropagation):
    kind = "VariableElimination"


ENGINES = {
    "ours": Ours,
    "pgmpy": Pgmpy,
    "pyagrum-lazy": LazyPropagation,
    "pyagrum-elimination": Elimination,
}
