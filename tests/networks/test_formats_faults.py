"""Faulty files get an error that names the file and the line."""

import gzip
import random

import pytest

from pyro_models.bayesian_network import BayesianNetwork, NetworkError
from pyro_models.bayesian_network.formats import storage

BIF = """network "a net" { /* two
  lines */ property "two
  lines"; }
variable a { type discrete [ 2 ] { y, n }; }
variable b { type discrete [ 2 ] { y, "n o" }; }
probability ( a ) { table 0.2, 0.8; }
probability ( b | a ) { // note
  (y) 0.9, 0.1;
  (n) 0.3, 0.7;
}"""
XML = """<?xml version="1.0"?>
<BIF VERSION="0.3"><NETWORK><NAME>net</NAME>
<VARIABLE TYPE="nature"><NAME>a</NAME><OUTCOME>y</OUTCOME><OUTCOME>n</OUTCOME></VARIABLE>
<VARIABLE><NAME>b</NAME><OUTCOME>y</OUTCOME><OUTCOME>no</OUTCOME></VARIABLE>
<DEFINITION><FOR>a</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>b</FOR>
<GIVEN>a</GIVEN>
<TABLE>0.9 0.1 <!-- two
lines -->
0.3 0.7</TABLE></DEFINITION>
</NETWORK></BIF>"""


def read(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return BayesianNetwork.read(path)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("( a ) { table 0.2, 0.8;", "( a | b ) { default 0.2, 0.8;", 7, "cycle"),
        ("b | a", "b | b", 7, "own parent"),
        ("b | a", "b | a, a", 7, "parent 'a' twice"),
        ("b | a", "b | A", 7, "'A' is not declared. Did you mean 'a'"),
        ("(n) 0.3, 0.7;", "", 7, r"\(a = n\) is missing"),
        ("(n)", "(y)", 9, "already given on line 8"),
        ("(n)", "(N)", 9, "no state 'N'. Did you mean 'n'"),
        ("(n)", "(n, y)", 9, "names 2 states"),
        ("(n)", "n", 9, "cannot read"),
        ("(n)", "table", 9, "both"),
        ("0.3, 0.7", "0.3, 0.6, 0.1", 9, "needs 2 probabilities here, not 3"),
        ("0.3, 0.7", "0,3 0,7", 9, "decimal mark"),
        ("0.3, 0.7", "", 9, "not 0"),
        ("0.3, 0.7", "0.3, 0.6", 9, r"\(a = n\) sums to 0.9"),
        ("0.3, 0.7", "-0.3, 1.3", 9, "negative"),
        ("0.3, 0.7", "nan, 0.7", 9, "not finite"),
        ("0.3, 0.7", "30%, 0.7", 9, "'30%' .* not a number"),
        ("0.1;", "0.1", 8, "no closing ';'"),
        ("0.7;", "0.7", 9, "no closing ';'"),
        ("0.8; }", "0.8;", 6, "no closing '}'"),
        ("0.2, 0.8", "0.2, 0.9", 6, "sums to 1.1"),
        ("[ 2 ] { y, n }", "[ 3 ] { y, n }", 4, "3 states but lists 2"),
        ("{ y, n }", "{ y, y }", 4, "state 'y' twice"),
        ("discrete [ 2 ] { y, n }", "continuous", 4, "type 'continuous'"),
        ("variable b", "variable a", 5, "already declared on line 4"),
        ("variable b", "varaible b", 5, "found 'varaible b"),
        ("( b | a )", "( a )", 7, "already has a table, on line 6"),
        ("probability ( a ) { table 0.2, 0.8; }", "", 4, "'a' has no table"),
        ("// note", "/* note", 7, "no closing"),
        ("variable b", "network c {} variable b", 5, "second network"),
    ],
)
def test_bif_faults(tmp_path, old, new, line, words):
    with pytest.raises(NetworkError, match=rf"net\.bif, line {line}: .*{words}"):
        read(tmp_path / "net.bif", BIF.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("<TABLE>0.2 0.8", "<GIVEN>b</GIVEN><TABLE>1 0 0 1", 6, "cycle"),
        ("<GIVEN>a", "<GIVEN>c", 7, "'c' is not declared"),
        ("<GIVEN>a</GIVEN>", "<GIVN>a</GIVN>", 7, "no <GIVN>"),
        ("<GIVEN>a</GIVEN>", "a", 8, "stray text"),
        ("0.3 0.7", "", 8, "needs 4 probabilities here, not 2"),
        ("0.3 0.7", "0.3 0.6", 10, r"\(a = n\) sums to 0.9"),
        ("0.3 0.7", "0.3 x", 10, "not a number"),
        ("0.3 0.7", "0.3 0.7</TABLE><TABLE>", 10, "second <TABLE>"),
        ("<TABLE>0.2 0.8</TABLE>", "", 5, "no <TABLE>"),
        ("nature", "decision", 3, "type 'decision'"),
        ("nature", "utility", 3, "type 'utility'"),
        (">no<", ">y<", 4, "state 'y' twice"),
        (">no<", "><5<", 4, "&lt;"),
        ('"1.0"', '"1.0" encoding="nonsense"', 1, "UTF-8"),
    ],
)
def test_xmlbif_faults(tmp_path, old, new, line, words):
    with pytest.raises(NetworkError, match=rf"net\.xml, line {line}: .*{words}"):
        read(tmp_path / "net.xml", XML.replace(old, new))


@pytest.mark.parametrize(("name", "text"), [("net.bif", BIF), ("net.xml", XML)], ids=["bif", "xml"])
@pytest.mark.parametrize("packing", ["", ".gz"])
def test_a_file_cut_off_anywhere(tmp_path, name, text, packing):
    data = text.replace("net<", "né<").replace("a net", "né").encode()
    data = gzip.compress(data) if packing else data
    path = tmp_path / (name + packing)
    assert len(read(path, data)) == 2
    for length in range(len(data)):
        with pytest.raises(NetworkError, match=rf"{path.name}, line \d+: .*cut off"):
            read(path, data[:length])


@pytest.mark.parametrize(("name", "text"), [("net.bif", BIF), ("net.xml", XML)], ids=["bif", "xml"])
@pytest.mark.filterwarnings("error")
def test_random_damage_is_read_or_placed(tmp_path, name, text):
    rng = random.Random(0)
    for _ in range(1500):
        start = rng.randrange(len(text))
        inserted = rng.choice(["", *'"{}()[];,|/*<>& \n\x0c\x00\u2028é1', "property ", "table "])
        try:
            network = read(
                tmp_path / name, text[:start] + inserted + text[start + rng.randrange(4) :]
            )
        except NetworkError as error:
            assert f"{name}, line " in str(error)
        else:
            assert network["b"].table[:, 0] == pytest.approx([0.9, 0.3], abs=0.02)


def test_entities_are_not_expanded(tmp_path):
    other = tmp_path / "other.dtd"
    other.write_text('<!ENTITY e "private">')
    for doctype in (
        '[<!ENTITY d "ha"><!ENTITY e "&d;&d;&d;">]',
        f'[<!ENTITY e SYSTEM "{other.as_uri()}">]',
        f'[<!ENTITY % p SYSTEM "{other.as_uri()}"> %p;]',
        f'SYSTEM "{other.as_uri()}"',
    ):
        text = XML.replace("<BIF", f"<!DOCTYPE BIF {doctype}><BIF").replace(">net<", ">&e;<")
        with pytest.raises(NetworkError, match=r"line 2: the XML entity '.' is not expanded"):
            read(tmp_path / "net.xml", text)


def test_the_limit_on_text(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", 2**20)
    with pytest.raises(NetworkError, match="limit of 1 MiB"):
        read(tmp_path / "net.bif.gz", gzip.compress(b" " * 2**21))
    with pytest.raises(NetworkError, match="limit of 1 MiB"):
        BayesianNetwork(name="x" * 2**21).add("a", "b").write(tmp_path / "net.bif.gz")


@pytest.mark.parametrize(("parents", "states"), [(30, "a b c"), (70, "a")])
def test_the_limit_on_a_default_row(tmp_path, parents, states):
    names = [f"v{i}" for i in range(parents + 1)]
    size = len(states.split())
    text = "".join(f"variable {v} {{ type discrete [{size}] {{ {states} }}; }}" for v in names)
    text += f"\nprobability ( {' '.join(names)} ) {{ default 1{' 0' * (size - 1)}; }}"
    with pytest.raises(NetworkError, match=r"line 2: .*limit of 50,000,000"):
        read(tmp_path / "net.bif", text)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("net.net", BIF.encode(), "End it in .bif"),
        ("net.gz", gzip.compress(BIF.encode()), "End it in .bif"),
        ("net.bif", gzip.compress(BIF.encode()), "add .gz"),
        ("net.bif.gz", BIF.encode(), "drop .gz"),
        ("net.bif", BIF.replace("n o", "né").encode("cp1252"), "line 5: .*Save it as UTF-8"),
        ("net.bif", XML.encode(), "end its name in .xml"),
    ],
    ids=range(6),
)
def test_a_file_that_is_not_what_its_name_says(tmp_path, name, data, words):
    with pytest.raises(NetworkError, match=words):
        read(tmp_path / name, data)
