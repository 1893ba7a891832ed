import re

import pytest
import torch

import numguard
from numguard.cli.main import main


def test_the_projection_demo_dies_plain_and_converges_guarded(capsys):
    assert main(["demo", "projection"]) == 0
    printed = capsys.readouterr().out
    assert "-> nan; the weights are NaN" in printed
    assert float(re.search(r"-> (\S+); the weights are finite", printed)[1]) < 1e-4
    assert all(words in printed for words in ("targets.mesh", "dataset[17]", "[4794]", "straddles"))


def test_the_survival_demo_converges_and_names_the_line(capsys):
    assert main(["demo", "survive"]) == 0
    plain, guarded = capsys.readouterr().out.split("numguard run --guard")
    assert "the last loss is nan" in plain and "the last loss is 0.0000" in guarded
    assert "turn_rays.py:13: div made NaN in the forward pass (step 731; sample 23365)" in guarded
    assert "skipped 2 of 1,000 optimizer steps" in guarded


@pytest.mark.exhaustive
def test_the_index_demo_names_the_value_the_bound_the_module_and_the_line(capsys):
    assert main(["demo", "index"]) == 0
    plain, traced = capsys.readouterr().out.split("numguard run add_twice.py:")
    assert "IndexError" in plain and "index 3 at position [0]" in traced and "size 3" in traced
    assert "module    Union" in traced and "features[rows[len(a[0]) :]] += b[1]" in traced


def test_the_speed_table_has_a_ratio_for_each_op(capsys):
    main(["demo", "speed"])
    assert len(re.findall(r"\d\.\d\dx ", capsys.readouterr().out)) == 9


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and numguard.build_info()["cpu_isa"] in printed


def test_check_is_reached(tmp_path):
    torch.save({"w": torch.tensor([torch.nan])}, tmp_path / "bad.pt")
    assert main(["check", str(tmp_path / "bad.pt")]) == 1


def test_an_unknown_command_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chekc"])
    assert "demo" in capsys.readouterr().err
