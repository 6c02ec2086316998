"""Tables as people and spreadsheets save them."""

import csv

import numpy as np
import pytest

import markov_l2o as ml
from markov_l2o.cli import tables

CLEAN = "well,plate,t0,t10,t20\nA1,007,1.5,2.25,\n=B2,012,-3e-2,NaN,4\n"
VALUES = [[1.5, 2.25, np.nan], [-0.03, np.nan, 4]]


def read(tmp_path, text, ids=(), x=None, encoding="utf-8"):
    (tmp_path / "in.csv").write_bytes(text.encode(encoding))
    return tables.read(tmp_path / "in.csv", {"y": (3,)}, ids, x)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "Plate reader, run 3\n\n" + CLEAN.replace("\nA1", "\n,,,,\n\nA1") + ",,,,\n",
        "Run 3;;;;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("t0,t10,t20", "0,10,20"),
        "well,plate,y_1,y_0,y_2\nA1,007,2.25,1.5,\n=B2,012,n/a,-0.03,4\n",
    ],
)
def test_a_table_gives_the_clean_result(tmp_path, text):
    theta, carried = read(tmp_path, text, x=[0, 10, 20])
    np.testing.assert_array_equal(theta["y"], VALUES)
    assert carried.to_dict("list") == {"well": ["A1", "=B2"], "plate": ["007", "012"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.25", "2.25 mV"), "row 2, column 't10'"),
        ('a,b,c\n"1,234",5,6\n', "ambiguous"),
        ("a;b;c\n1,5;2.5;6\n", "one decimal mark"),
        ("n,a,b,c\n1,2,3,4\n", "--id"),
        ("id,t0,t1\n1,2,3\n", "not clear"),
        ("a,a,b\n1,2,3\n", "more than one column"),
        ("7,2,3,4\n5,6,7,8\n", "add a header"),
        ("a,b,c\n", "no rows"),
        ("\n\n", "empty"),
        ("", "empty"),
        (f"```csv\n{CLEAN}```\n", "row 5, holds nothing but '```'"),
        (CLEAN + "\nMeasured at 25 °C,,,,\n", "row 5, holds nothing but 'Measured"),
        ("id,a,b,c\nx,1,2,3\ny,4,5,6\nz,1,1,2\nTotal,6,8,11\n", "row 5, holds the sums"),
    ],
)
def test_an_unclear_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_other_encodings_are_named(tmp_path):
    with pytest.raises(ValueError, match="UTF-8"):
        read(tmp_path, CLEAN, encoding="utf-16")


def test_the_command_line_fits_tables_and_arrays(run, tmp_path):
    problem = ml.problems.diffusion()
    truth = ml.solve(problem, theta := {"y": np.stack([example["y"] for example in problem.examples[:2]])})
    rows = [
        ["voxel", "note", *(f"b{i}" for i in range(16))],
        ["001", "=1+1", *theta["y"][0]],
        ["002", "é", *theta["y"][1]],
    ]
    with (tmp_path / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    np.save(tmp_path / "in.npy", theta["y"][None])
    for kind in ("csv", "npy"):
        assert run(f"solve diffusion --algorithm levenberg-marquardt --data in.{kind} --out out.{kind}")[0] == 0
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        first, second = csv.DictReader(file)
    assert [first["voxel"], first["note"], second["note"], first["status"]] == ["001", "'=1+1", "é", "solved"]
    assert float(second["x_2"]) == truth.x[1, 2] and float(first["standard_errors_0"]) == truth.standard_errors[0, 0]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy")["x"], truth.x[None])
