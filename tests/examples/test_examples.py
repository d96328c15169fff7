import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

CLEAN = "group,value\nNA,1.5\nNA,2.5\nb,-3\n"


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("-", "\N{MINUS SIGN}").replace("NA,2", "NA\N{NO-BREAK SPACE},2"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        '\n Group , Value ,\n"NA", 1.5,\n,,\nNA ,2.5 ,\nb,-3,\n\n',
        ",group,value\n0,NA,1.5\n1,NA,2.5\n2,b,-3",
    ],
)
def test_tables_read_alike_however_they_were_saved(example, text):
    files = example("files")
    table = files.read_table(write("data.csv", text))
    assert table.shape == (3, 2) and list(files.column(table, "group")) == ["NA", "NA", "b"]
    assert list(files.numbers(table, "value")) == [1.5, 2.5, -3]


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("Survey\n" + CLEAN, "line 2: 2 cells, but the header on line 1 has 1.*no titles"),
        ("Survey,\n" + CLEAN, "line 1: column 2 has data but no name.*no titles"),
        (CLEAN + "B,1\n", "line 5: 'B' in column 'group' is nearly 'b'"),
        (CLEAN + "b.,1\n", "line 5: 'b.' in column 'group' is nearly 'b'"),
        (CLEAN + "Subtotal,1\nc,2\n", "line 5: 'Subtotal'"),
        (CLEAN + "\nb,n/a\n", "line 6: 'n/a' in column 'value'"),
        (CLEAN + ",4\n", "line 5: '' in column 'group' is empty"),
        (CLEAN + "Total,1\n", "line 5: 'Total'"),
        ("group;value\na;1,5\n", "line 2: '1,5'"),
        (CLEAN.replace("value", "score"), "no column 'value'"),
        ("", "needs a header"),
    ],
)
def test_bad_tables_are_refused_by_line(example, content, message):
    with pytest.raises(ValueError, match=message):
        example("hierarchical").main([str(write("data.csv", content))])


def test_hierarchical_recovers_group_means(example, capsys):
    rng, means = np.random.default_rng(0), {"north": 990, "south": 1000, "$ea$t": 1020}
    rows = [f"{name},{mean + rng.normal()}" for name, mean in means.items() for _ in range(25)]
    write("data.csv", "\n".join(["site,yield", *rows]))
    example("hierarchical").main(["data.csv", "--group", "site", "--value", "yield"])
    printed = capsys.readouterr().out
    for name, mean in means.items():
        estimate = re.search(rf"mean\[{re.escape(name)}\] +(\S+)", printed)[1]
        assert float(estimate) == pytest.approx(mean, abs=0.8)  # four standard errors
    assert Path("output/traces.png").exists()


def test_autoencoder_draws_rows_in_the_units_of_the_file(example):
    data = np.random.default_rng(0).normal([100, -5], [10, 1], (200, 2))
    write("data.csv", "id,a,b\n" + "\n".join(f"row,{a},{b}" for a, b in data))
    example("autoencoder").main(["data.csv", "--ignore", "id", "--steps", "100", "--latent", "1"])
    assert np.allclose(np.load("output/vae_draws.npy").mean(0), [100, -5], rtol=0.06)
    with pytest.raises(ValueError, match="Add a header"):
        example("autoencoder").main([str(write("bare.csv", "1.5e0,2e0\n3,4\n5,6\n"))])


def test_autoencoder_pictures_square_images(example):
    np.save("images.npy", np.random.default_rng(0).random((30, 6, 6)))
    example("autoencoder").main(["images.npy", "--steps", "5"])
    assert Path("output/vae_images.png").exists()


def test_topics_separates_two_subjects(example, capsys):
    subjects = ["cloud rain storm wind", "café goal match team"]
    write("texts.txt", "\n".join(f"{subjects[i % 2]} " * 5 for i in range(30)))
    example("topics").main(["texts.txt", "--units", "3", "2", "--steps", "200"])
    printed = re.findall(r"topic +\d+: (.*)", capsys.readouterr().out)
    assert set(subjects) <= {" ".join(sorted(line.split()[:4])) for line in printed}
    assert Path("output/topics.png").exists()


def test_an_ignored_column_may_have_gaps(example):
    path = write("data.csv", "a,Notes\n1,checked\n2,\n")
    assert example("autoencoder").read_rows(path, ["notes"]).tolist() == [[1], [2]]


@pytest.mark.parametrize("name", ["autoencoder", "convolutional_vae"])
def test_bad_arrays_are_refused_by_name(example, name):
    np.save("words.npy", ["a", "b"])
    np.save("gap.npy", [[1.0], [np.nan]])
    for path, message in [
        (write("empty.npy", ""), "holds no array"),
        (write("table.npy", CLEAN), "holds no array"),
        ("words.npy", "must hold rows of numbers"),
        ("gap.npy", "has a missing or infinite value in row 1"),
    ]:
        with pytest.raises(ValueError, match=f"{path} {message}"):
            example(name).main([str(path)])


def test_a_total_in_an_ignored_column_is_refused(example):
    write("data.csv", "id,a\nfirst,1\nsecond,2\nTotal,3\n")
    with pytest.raises(ValueError, match="line 4: 'Total' looks like a summary"):
        example("autoencoder").main(["data.csv", "--ignore", "id"])


@pytest.mark.parametrize(
    "text, words",
    [
        ("The ﬁnal cafe\u0301 of x86_64 is Größe", ["the", "final", "café", "größe"]),
        ("किताब, विद्यालय।", ["किताब", "विद्यालय"]),
        ("天气好。GPU市场", ["gpu", "天气", "气好", "市场"]),
        ("학교 матч", ["학교", "матч"]),
    ],
)
def test_words_are_found_in_many_scripts(example, text, words):
    assert example("corpus").words(text) == words


def test_a_folder_gives_its_visible_text_files(example, capsys):
    for folder in ("sub.txt", ".ipynb_checkpoints"):
        Path(".texts", folder).mkdir(parents=True)
        write(f".texts/{folder}/a.TXT", folder)
    for name, content in {"._a.txt": b"\0\xff", "photo.jpg": b"\xff", "empty.txt": b""}.items():
        write(f".texts/{name}", content)
    write(".texts/=1+1.txt", "sum")
    found = example("corpus").read_documents(Path(".texts"))
    assert found == {"./=1+1.txt": "sum", "./sub.txt/a.TXT": "sub.txt"}
    assert "photo.jpg" in capsys.readouterr().out


def test_saved_topics_score_new_documents(example, capsys, recwarn):
    subjects = ["天气 下雨 und ", "гол матч und "]
    write("texts.txt", "\n".join(subjects[i % 2] * 9 for i in range(30)))
    write("stop.txt", "Und\n")
    main = example("topics").main
    main(["texts.txt", "--units", "3", "--steps", "200", "--stop-words", "stop.txt"])
    assert "4 terms" in capsys.readouterr().out
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    write("new.txt", f"{subjects[0] * 5}\n\n{subjects[1] * 5}\nunheard")
    write("other.txt", "rain storm wind\n" * 10)
    main(["other.txt", "--units", "2", "--steps", "1"])
    main(["new.txt", "--model", "output/texts_topics"])
    shares = pd.read_csv("output/topic_shares.csv", index_col=0)
    assert list(shares.index) == ["line 1", "line 3", "line 4"]
    assert "天气" in shares.iloc[0].idxmax().split()[2:4]
    assert "матч" in shares.iloc[1].idxmax().split()[2:4]
    assert shares.iloc[2].isna().all()
    with pytest.raises(ValueError, match="holds no model"):
        main(["new.txt", "--model", "."])


def test_the_default_corpus_is_large_enough(example):
    assert len(example("topics").python_documentation()) > 500


def test_flow_guide_reports_a_better_bound_than_the_mean_field(example, capsys):
    example("flow_guide").main([])
    bounds = [float(found) for found in re.findall(r"ELBO (\S+),", capsys.readouterr().out)]
    assert len(bounds) == 4 and bounds[1] > bounds[0] and bounds[3] > bounds[2]
    assert Path("output/flow_guide.png").exists()
