"""Files that must be read, and networks that must come back as they were written."""

import gzip
import itertools
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_models.bayesian_network import BayesianNetwork, NetworkError, Variable

DATA = Path(__file__).parents[3] / "shared" / "data"
PUBLIC = sorted([*DATA.glob("bif/*"), *DATA.glob("xmlbif/*")])

HEAD = """network lawn { }
variable rain { type discrete [ 2 ] { yes, no }; }
variable tap { type discrete [ 3 ] { off, <5, 5-12+ }; }
variable wet { type discrete [ 2 ] { yes, no }; }
probability ( rain ) { table 0.2, 0.8; }
probability ( tap ) { table 0.5, 0.25, 0.25; }
"""
ROWS = [
    "(yes, off) 0.8, 0.2;",
    "(yes, <5) 0.9, 0.1;",
    "(yes, 5-12+) 1, 0;",
    "(no, off) 0, 1;",
    "(no, <5) 0.6, 0.4;",
    "(no, 5-12+) 0.9, 0.1;",
]
BIF = HEAD + "probability ( wet | rain, tap ) {\n" + "\n".join(ROWS) + "\n}\n"
WET = [[[0.8, 0.2], [0.9, 0.1], [1, 0]], [[0, 1], [0.6, 0.4], [0.9, 0.1]]]
LAWN = (
    BayesianNetwork(name="lawn")
    .add("rain", ["yes", "no"], [0.2, 0.8])
    .add("tap", ["off", "<5", "5-12+"], [0.5, 0.25, 0.25])
    .add("wet", ["yes", "no"], WET, ["rain", "tap"])
)
XML = """<?xml version="1.0"?>
<!DOCTYPE BIF [ <!ELEMENT BIF ( NETWORK )*> ]>
<BIF VERSION="0.3"><NETWORK><NAME>lawn</NAME>
<DEFINITION><FOR>wet</FOR><GIVEN>rain</GIVEN><GIVEN>tap</GIVEN>
<TABLE>0.8 0.2 0.9 0.1 1 0<!-- no rain -->0 1
  6e-1 .4 0.9 0.1</TABLE></DEFINITION>
<VARIABLE><NAME> rain </NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME><PROPERTY/></VARIABLE>
<VARIABLE TYPE="nature"><NAME>tap</NAME>
<OUTCOME>off</OUTCOME><OUTCOME>&lt;5</OUTCOME><OUTCOME><![CDATA[5-12+]]></OUTCOME></VARIABLE>
<VARIABLE><NAME>wet</NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<DEFINITION><FOR>rain</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>tap</FOR><TABLE>0.5 0.25 0.25</TABLE></DEFINITION>
</NETWORK></BIF>
"""


def read(folder, text, name="net.bif"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return BayesianNetwork.read(folder / name)


def with_wet(body, header="wet | rain, tap"):
    return f"{HEAD}probability ( {header} ) {{ {body} }}"


SPELLINGS = {
    "plain": BIF,
    "crlf and byte-order mark": "\ufeff" + BIF.replace("\n", "\r\n"),
    "carriage returns": BIF.replace("\n", " // note\r"),
    "one line": BIF.replace("\n", ""),
    "tight": BIF.replace(", ", ",").replace(" | ", "|").replace(" {", "{").replace(" (", "("),
    "block comments": BIF.replace(" ", ' /* }; " property \n // */ '),
    "line comments": BIF.replace(" ", ' // }; " /* property\n'),
    "no commas or bar": BIF.replace(",", "").replace("|", ""),
    "quotes": BIF.replace("yes", '"yes"').replace("rain", '"rain"').replace("<5", '"<5"'),
    "tables first": "\n".join(BIF.splitlines()[4:] + BIF.splitlines()[:4]),
    "table": with_wet("table 0.8 0.9 1 0 0.6 0.9  0.2 0.1 0 1 0.4 0.1;", "wet rain tap"),
    "default first": with_wet("default 0.9, 0.1;" + ROWS[0] + "".join(ROWS[2:5])),
    "default last": with_wet(ROWS[0] + "".join(ROWS[2:5]) + "default 0.9, 0.1;"),
    "exponents": BIF.replace("0.25", "2.5E-1").replace("0.8", ".8"),
    "empty label": BIF.replace("table 0.2", "() 0.2"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_bif_spellings(tmp_path, spelling):
    assert read(tmp_path, SPELLINGS[spelling]) == LAWN


def test_rows_are_placed_by_label(tmp_path):
    for rows in itertools.islice(itertools.permutations(ROWS), 0, None, 23):
        assert read(tmp_path, with_wet(" ".join(rows))) == LAWN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_xmlbif(tmp_path, encoding):
    assert read(tmp_path, XML.replace("\n", "\r\n").encode(encoding), "net.xml") == LAWN


def test_unquoted_names_with_spaces(tmp_path):
    text = BIF.replace("rain", "heavy rain").replace("off", "shut (by hand)")
    network = read(tmp_path, text)
    assert network["wet"].parents == ("heavy rain", "tap")
    assert network["tap"].states[0] == "shut (by hand)"
    assert network["wet"].table.tolist() == WET


def test_unquoted_states_with_semicolons(tmp_path):
    network = read(tmp_path, BIF.replace("<5", "[0;5["))
    assert network["tap"].states == ("off", "[0;5[", "5-12+")
    assert network["wet"].table.tolist() == WET


def test_properties(tmp_path):
    network = read(
        tmp_path,
        """network n { property "a; b" /* c */ ; property url = http://example.org/x ; }
        variable property { property at = (1, 2) /* ; */; type discrete[2] { property , b };
          property label = "x;y"; }
        probability ( property ) { property fitted {by} hand; table 0.5 0.5; }""",
    )
    assert network.properties == ("a; b", "url = http://example.org/x")
    assert network["property"].states == ("property", "b")
    assert network["property"].properties == ("at = (1, 2)", 'label = "x;y"', "fitted {by} hand")


@pytest.mark.parametrize("suffix", [".bif", ".xml", ".xmlbif", ".bifxml"])
@pytest.mark.parametrize("packing", ["", ".gz"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_the_name_chooses_the_format(tmp_path, suffix, packing, case):
    path = tmp_path / case(f"lawn.v2{suffix}{packing}")
    LAWN.write(str(path))
    data = gzip.decompress(path.read_bytes()) if packing else path.read_bytes()
    assert data.startswith(b"network" if suffix == ".bif" else b"<?xml")
    assert BayesianNetwork.read(str(path)) == LAWN


@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.name)
def test_public_networks_round_trip(tmp_path, path):
    network = BayesianNetwork.read(path)
    for name in ("copy.bif", "copy.xml"):
        network.write(tmp_path / name)
        assert BayesianNetwork.read(tmp_path / name) == network


@pytest.mark.skipif(not PUBLIC, reason="needs the public networks")
def test_public_networks_have_their_published_contents():
    munin = BayesianNetwork.read(DATA / "bif/munin.bif.gz")
    assert (len(munin), sum(len(munin[name].parents) for name in munin)) == (1041, 1397)
    dog = BayesianNetwork.read(DATA / "xmlbif/dog-problem.xml")
    assert dog["dog-out"].parents == ("bowel-problem", "family-out")
    assert dog["dog-out"].table[..., 0].tolist() == [[0.99, 0.97], [0.9, 0.3]]


ODD = [*"\"'\\,;|(){}[]<>&/* \t\n\r\x00\x1c\x85\xa0\u2028\ufeffé雨a0", "//", "/*", "*/", ", "]
ODD += ["property", "table", "default", "variable", "probability", "network", "]]>", "&amp;"]
TEXT = st.lists(st.sampled_from(ODD), max_size=4).map("".join)
NAMES = st.lists(TEXT.filter(bool), min_size=3, max_size=3, unique=True)


@pytest.mark.parametrize(("name", "unwritable"), [("n.bif", "\r"), ("n.xml", "\x00\x1c")])
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(names=NAMES, states=NAMES, notes=st.lists(TEXT, min_size=3, max_size=3))
def test_odd_text_survives_or_is_refused(tmp_path_factory, name, unwritable, names, states, notes):
    rng = np.random.default_rng(0)
    variables = [
        Variable(names[i], states, names[:i], rng.dirichlet([0.1] * 3, (3,) * i), notes[1:])
        for i in (2, 0, 1)
    ]
    network = BayesianNetwork(variables, notes[0], notes[1:])
    path = tmp_path_factory.getbasetemp() / name
    path.write_text("old")
    if set(unwritable) & set("".join(names + states + notes)):
        with pytest.raises(NetworkError, match="cannot hold"):
            network.write(path)
        assert path.read_text() == "old"
    else:
        network.write(path)
        assert BayesianNetwork.read(path) == network


@pytest.mark.parametrize("name", ["net.bif", "net.xml"])
@pytest.mark.parametrize(
    "network",
    [
        BayesianNetwork(),
        BayesianNetwork().add("\ud800", "a"),
        BayesianNetwork().add("a", ["", "b"]),
        BayesianNetwork().add("", ["a", "b"]),
    ],
)
def test_what_would_not_be_read_is_not_written(tmp_path, name, network):
    with pytest.raises(NetworkError, match="Cannot write"):
        network.write(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("disk full")

    (tmp_path / "net.bif").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        LAWN.write(tmp_path / "net.bif")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_writing_keeps_a_link_and_private_permissions(tmp_path):
    target, link = tmp_path / "target.bif", tmp_path / "link.bif"
    target.touch(0o600)
    link.symlink_to(target)
    LAWN.write(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert BayesianNetwork.read(target) == LAWN
