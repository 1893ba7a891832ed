"""Plurals and tables, and the messages in which a count can be one."""

import pytest
import torch

import numguard as ng
from numguard._text import counted, table


@pytest.mark.parametrize(
    ("one", "many"),
    [("step", "steps"), ("class", "classes"), ("matrix", "matrices"), ("index", "indices")],
)
def test_a_noun_agrees_with_its_count(one, many):
    assert [counted(n, one) for n in (0, 1, 2000)] == [f"0 {many}", f"1 {one}", f"2,000 {many}"]


def test_a_table_drops_empty_columns_and_lets_a_last_cell_run_on():
    rows = [("a", "", "long", ""), ("wider", "", "b", "end"), ("a remark that is wider than all",)]
    assert table(rows, gap=" ") == ["a     long", "wider b    end", *rows[2]]
    assert table(rows[:2], gap=" ", widest=2) == ["a  long", "wider b  end"]


def embed_in_one_row():
    with ng.trace():
        torch.nn.Embedding(1, 2)(torch.tensor([0, 1]))


def project_one_ahead():
    points = torch.tensor([[0.0, 0, 1], [0, 0, 0]])
    ng.safe_project(points, torch.eye(3), on_bad="raise")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (project_one_ahead, "1 point lies in front"),
        (lambda: ng.safe_sqrt(-torch.ones(1), on_bad="raise"), "1 of 1 element is invalid"),
        (lambda: ng.safe_index(torch.ones(2), torch.tensor([0, 2])), "(1 of 2 is)"),
        (embed_in_one_row, "a table of 1 row (1 of 2 is)"),
    ],
)
def test_one_is_singular(call, words):
    with pytest.raises(ng.NumguardError) as caught:
        call()
    assert words in str(caught.value)
