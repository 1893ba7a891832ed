import pytest
import torch

import numguard as ng

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def test_well_formed_tensors_pass(device):
    dense = torch.randn(4, 6, device=device).relu()
    batch = torch.stack([dense, dense.flip(0)])
    for tensor in (
        dense.to_sparse(),
        dense.to_sparse(1),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 3)),
        batch.to_sparse_csr(),
        (0 * dense).to_sparse(),
        (0 * dense).to_sparse_csr(),
    ):
        assert ng.check_sparse(tensor) is tensor
    with pytest.raises(TypeError, match="must be sparse"):
        ng.check_sparse(dense)


@pytest.mark.parametrize(
    ("indices", "coalesced", "words"),
    [
        ([[0, 1], [2, 3]], False, r"index 3 at position \[1, 1\] is out of bounds for size 3"),
        ([[-1, 1], [2, 2]], False, "index -1"),
        ([[1, 1], [2, 2]], True, "marked coalesced"),
        ([[1, 0], [0, 2]], True, "marked coalesced"),
    ],
)
def test_bad_coo(device, indices, coalesced, words):
    tensor = torch.sparse_coo_tensor(
        indices, [1.0, 2.0], (5, 3), device=device, check_invariants=False, is_coalesced=coalesced
    )
    with pytest.raises(ng.IndexOutOfBoundsError, match=words):
        ng.check_sparse(tensor)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize(
    ("offsets", "indices", "words"),
    [
        ([0, 2, 2, 3], [0, 3, 1], "index 3 at position"),
        ([0, 2, 9, 3], [0, 1, 1], "index 9 at position"),
        ([1, 2, 2, 3], [0, 1, 1], "must be 0"),
        ([0, 2, 1, 3], [0, 1, 2], "less than the one before"),
        ([0, 1, 2, 2], [0, 1, 2], "must be 3"),
        ([0, 2, 3], [0, 1, 2], "must have 4"),
        ([0, 2, 2, 3], [1, 1, 0], "repeated or out of order"),
    ],
)
def test_bad_compressed(device, layout, offsets, indices, words):
    tensor = torch.sparse_compressed_tensor(
        offsets, indices, [1.0] * 3, (3, 3), layout=layout, device=device, check_invariants=False
    )
    with pytest.raises(ng.IndexOutOfBoundsError, match=words):
        ng.check_sparse(tensor)
