"""Hints for linear algebra at singular matrices and at repeated values."""

from __future__ import annotations

from numguard.tracing.hints.rules import Rule, backward, divides_by_zero, singular

NOT_DEFINITE = (
    "The matrix is not positive definite. If rounding or duplicate rows did that, use "
    "numguard.safe_cholesky, which adds the least jitter that works to the failing matrices only."
)
SINGULAR_MATRIX = (
    "The matrix is singular. To leave such matrices of a batch out, use numguard.safe_inv or "
    "numguard.safe_solve with return_mask=True. For the least-squares answer of least norm, use "
    "torch.linalg.pinv. If it is a covariance or a Hessian, add a small multiple of the identity."
)
SOLVERS = (
    "linalg_inv_ex linalg_solve_ex linalg_lu_solve linalg_ldl_solve linalg_solve_triangular "
    "triangular_solve cholesky_solve cholesky_inverse linalg_lstsq"
)

RULES = (
    Rule(
        "equal singular values",
        "linalg_svd",
        divides_by_zero,
        "There are equal singular values, or one is 0 in a matrix that is not square, and the "
        "gradient of the singular vectors divides by the gap. Use numguard.safe_svd, which is "
        "right there for any smooth loss, as one on a nearest rotation. If the values are "
        "enough, use torch.linalg.svdvals.",
    ),
    Rule(
        "equal eigenvalues",
        "linalg_eigh",
        divides_by_zero,
        "There are equal eigenvalues, and the gradient of the eigenvectors divides by their gap. "
        "Use numguard.safe_eigh, which is right there for any smooth loss, as one on a plane's "
        "normal or a matrix root. If the values are enough, use torch.linalg.eigvalsh.",
    ),
    Rule(
        "equal eigenvalues of a general matrix",
        "linalg_eig",
        divides_by_zero,
        "There are equal eigenvalues, and the gradient of the eigenvectors divides by their gap. "
        "If the values are enough, use torch.linalg.eigvals. If the matrix is symmetric, use "
        "numguard.safe_eigh.",
    ),
    Rule("not definite", "linalg_cholesky_ex cholesky", singular, NOT_DEFINITE),
    Rule(
        "singular matrix",
        SOLVERS,
        lambda seen: singular(seen) and seen.kernel in SOLVERS.split(),
        SINGULAR_MATRIX,
    ),
    Rule(
        "determinant of 0",
        "linalg_slogdet",
        singular,
        "The matrix is singular, so its determinant has no logarithm. If it is a covariance or a "
        "kernel matrix, add a small multiple of the identity.",
    ),
    Rule(
        "rank-deficient factors",
        "linalg_qr linalg_lu linalg_lu_factor_ex",
        lambda seen: backward(seen) and singular(seen) and seen.kernel == "linalg_solve_triangular",
        "The matrix does not have full rank, and the gradient of {op} divides by its pivots. "
        "Remove the dependent columns, or add a small multiple of the identity.",
    ),
    Rule(
        "root of a singular matrix",
        "linalg_matrix_sqrth linalg_polar",
        lambda seen: backward(seen) and singular(seen),
        "The matrix is singular, and there {op} has no finite slope. If it is a covariance, or "
        "should be near a rotation, add a small multiple of the identity.",
    ),
    Rule(
        "singular reflector",
        "linalg_householder_product ormqr",
        divides_by_zero,
        "The gradient inverts each I - tau v v^T, and one of them is singular. A reflection has "
        "tau = 2 / |v|^2, where v has its leading 1: compute tau so, or take it from torch.geqrf.",
    ),
)
