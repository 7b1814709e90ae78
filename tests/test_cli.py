"""The commands on a model."""

import json
import subprocess
import sys

import pandas as pd
import pytest

from pa_sim.cli import main
from pa_sim.models import MODELS

MODEL = """
import pyro, pyro.distributions as dist, torch
print("loading")

def model():
    print("loading")
    z = pyro.sample("=Z", dist.Bernoulli(0.5 * torch.ones(2)).to_event(1))
    x = pyro.sample("X", dist.Normal(z.sum(), 1.0))
    pyro.sample("Y", dist.Poisson(1 + z[0] + x.abs()))
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return (code, *capsys.readouterr())

    return run


def test_help_needs_no_torch():
    script = (
        "import sys; from pa_sim.cli import build_parser; build_parser().format_help(); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_models(run):
    assert list(json.loads(run("models --json")[1])) == list(MODELS)
    assert "Poisson, from =Z, X" in run("models mine.py:model")[1]


def test_expect(run):
    printed = json.loads(run("expect example4 --outcome Y --given X=1 --blocked Z1 --json")[1])
    assert (printed["value"], printed["se"]) == (pytest.approx(1238 / 589), 0)
    assert json.loads(run("expect mine.py:model --outcome Y --given =Z=[1,0],X=-1 --json")[1])[
        "value"
    ] == pytest.approx(3, abs=1e-12)
    assert json.loads(run("expect example4 --outcome Y --given Y=2.5.. --do X=0 --json")[1])["value"] == pytest.approx(
        2
    )


def test_an_element_as_the_outcome_and_a_negative_value(run):
    printed = json.loads(run("expect mine.py:model --outcome =Z[1] --do X=-1e-1 --json")[1])
    assert printed["value"] == 0.5
    assert run("spurious mine.py:model --treatment X --outcome Y --at -1e-1")[0] == 0
    assert run("sample obesity -n 1e2 --plot draws.png")[0] == 0


def test_spurious_prints_json_alone_and_draws(run, tmp_path):
    code, out, _ = run("spurious mine.py:model --treatment X --outcome Y --at 1 --json --plot out.png")
    assert code == 0
    assert json.loads(out)["terms"]["=Z"]["value"] == pytest.approx(json.loads(out)["total"]["value"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_total_variation(run):
    printed = json.loads(
        run("total-variation example4 --treatment X --outcome Y --x0 0 --x1 1 --order Z2,Z1 --json")[1]
    )
    assert (printed["total"]["value"], printed["direct"]["value"]) == pytest.approx((1.48, 1.0))
    assert list(printed["spurious_x1"]["terms"]) == ["Z2", "Z1"]


def test_sample_saves_names_as_text(run):
    assert "20 draws given X = 1" in run("sample mine.py:model -n 20 --given X=1 --seed 0 --out draws.csv")[1]
    run("sample mine.py:model -n 20 --given X=1 --seed 0 --out draws.parquet")
    as_text, typed = pd.read_csv("draws.csv"), pd.read_parquet("draws.parquet")
    assert (as_text.columns[0], typed.columns[0]) == ("'=Z[0]", "=Z[0]")
    assert (as_text.to_numpy() == typed.to_numpy()).all()


def test_a_range_a_subgroup_and_several_treatments(run, tmp_path):
    curve = json.loads(run("spurious example4 --treatment X --outcome Y --at 0:1:2 --json --plot c.png --out c.csv")[1])
    assert [case["total"]["value"] for case in curve["cases"]] == pytest.approx([-0.24, 0.24])
    assert pd.read_csv("c.csv").set_index(["X", "term"]).loc[(1, "total"), "value"] == pytest.approx(0.24)
    assert (tmp_path / "c.png").exists()
    within = json.loads(run("spurious example4 --treatment X --outcome Y --at 1 --given Z1=0 --json")[1])
    assert within["levels"]["E[Y | X = 1, Z1 = 0]"]["value"] == pytest.approx(1 + 0.10 / 0.19)
    both = run("total-variation example4 --treatment X,Z2 --outcome Y --x0 0,0 --x1 1,1 --quantile 0.99 --json")[1]
    assert json.loads(both)["causal"]["value"] == 2


def test_a_file_of_rows_in_and_out(run, tmp_path):
    (tmp_path / "rows.csv").write_text("name;Z1;Z2;X;value\n=ann;1;1;1;-0,5\nbo;0;;0;2\n")
    (tmp_path / "rule.py").write_text("def flip(v):\n    return 1 - v['X']\n")
    line = "expect example4 --outcome Y --rows rows.csv --do X=rule.py:flip"
    assert run(f"{line} --columns Z1,Z2,X --out out.csv")[0] == 0
    saved = pd.read_csv("out.csv")
    assert (saved["name"].tolist(), saved["value"].tolist()) == (["'=ann", "bo"], ["-0,5", "2"])
    assert saved["value_"].tolist() == pytest.approx([2, 1 + 0.4 * 0.5 / (0.4 * 0.5 + 0.6 * 0.7)])
    assert "no site 'name'" in run(line)[2]


def test_a_table_of_posterior_draws(run, tmp_path):
    (tmp_path / "draws.csv").write_text("=Z[0],=Z[1]\n0,0\n1,0\n1,1\n1,1\n")
    printed = json.loads(run("expect mine.py:model --outcome Y --do X=0 --posterior draws.csv --json")[1])
    assert (printed["value"], printed["interval_kind"]) == (pytest.approx(1.75), "credible")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expect example4 --outcome Y --do X=0:1", "a range such as"),
        ("expect example4 --outcome Y --do X=0 --plot out.png", "needs many cases"),
        ("spurious example4 --treatment X --outcome Y --at 0:2:3", "Case 2: "),
        ("spurious --data t.csv --treatment X --outcome Y --at 1 --given Z=1", "is for a model"),
        ("expect exampel4 --outcome Y", "Did you mean 'example4'"),
        ("expect example4 --outcome y", "Did you mean 'Y'"),
        ("expect example4 --outcome Y --given X", "SITE=VALUE"),
        ("expect example4 --outcome Y --given X=1,5", "must be a number"),
        ("expect example4 --outcome Y --given X=1 --given X=0", "twice"),
        ("expect example4 --outcome Y --given X=7", "impossible"),
        ("expect example4 --outcome Y --device cuda:99", "can't be used here"),
        ("expect mine.py --outcome Y", "FILE.py:NAME"),
        ("expect absent.py:model --outcome Y", "no file"),
        ("expect mine.py:modle --outcome Y", "Did you mean 'model'"),
        ("spurious --treatment X --outcome Y --at 1", "Give a model"),
        ("spurious example4 --treatment X --outcome Y --at 1 --confounders Z1", "is for --data"),
        ("spurious example4 --treatment X --outcome Y --at 1 --estimator ipw", "is for --data"),
        ("spurious example4 --treatment X --outcome Y --at 1 --plot absent/out.png", "no folder"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit(run, line, message):
    code, out, err = run(line)
    assert (code != 0, out) == (True, "")
    assert message in err
    assert len(err.replace("loading\n", "").splitlines()) == 1
