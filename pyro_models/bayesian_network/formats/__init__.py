"""Networks in files: BIF and XMLBIF, plain or gzipped, chosen by the file's name."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from inference.files import replacing
from pyro_models.bayesian_network.formats import storage
from pyro_models.bayesian_network.formats.bif_reader import read_bif
from pyro_models.bayesian_network.formats.bif_writer import write_bif
from pyro_models.bayesian_network.formats.draft import MAX_NUMBERS, MAX_PARENTS, Contents
from pyro_models.bayesian_network.formats.xmlbif_reader import read_xmlbif
from pyro_models.bayesian_network.formats.xmlbif_writer import write_xmlbif
from pyro_models.bayesian_network.variables import NetworkError

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork


READERS = {".bif": read_bif, ".xml": read_xmlbif, ".xmlbif": read_xmlbif, ".bifxml": read_xmlbif}


def read_network(path: str | os.PathLike) -> Contents:
    path = Path(path)
    return READERS[_suffix(path)](storage.load(path), str(path))


def write_network(network: "BayesianNetwork", path: str | os.PathLike) -> None:
    path = Path(path)
    writer = write_bif if _suffix(path) == ".bif" else write_xmlbif
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise NetworkError("give the name of a file in a folder that exists.")
        _check_readable(network)
        data = storage.pack("".join(writer(network)), path)
    except NetworkError as error:
        raise NetworkError(f"Cannot write {path}: {error}") from None
    # Resolving keeps a symbolic link a link.
    with replacing(path.resolve()) as draft:
        draft.write_bytes(data)
        if path.exists():
            draft.chmod(path.stat().st_mode)


def _suffix(path: Path) -> str:
    name = path.name.lower().removesuffix(".gz")
    for suffix in READERS:
        if name.endswith(suffix):
            return suffix
    raise NetworkError(
        f"Cannot tell the format of {path} from its name. End it in .bif for BIF, or in .xml, "
        ".xmlbif or .bifxml for XMLBIF, and add .gz if it is gzipped."
    )


def _check_readable(network: "BayesianNetwork") -> None:
    """Refuse to write what reading would refuse."""
    if not len(network):
        raise NetworkError("the network has no variables. Add one first.")
    variables = [network[name] for name in network]
    for variable in variables:
        if "" in (variable.name, *variable.states):
            raise NetworkError(f"{variable.name!r} or one of its states has no name. Give it one.")
    if sum(variable.table.size for variable in variables) > MAX_NUMBERS or any(
        len(variable.parents) > MAX_PARENTS for variable in variables
    ):
        raise NetworkError(
            f"a file holds at most {MAX_NUMBERS:,} probabilities, and {MAX_PARENTS} parents a "
            "variable. Use fewer parents or states."
        )
