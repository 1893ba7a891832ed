"""Hints for linear algebra at singular matrices and at repeated values."""

from __future__ import annotations

from numguard.tracing.hints.rules import INTO_MEAN, Rule, backward, divides_by_zero, singular

_NOISE = (
    "If it is a covariance, add the variance of its noise to the diagonal; the result then "
    "depends on that."
)
NOT_DEFINITE = (
    "The matrix is not positive definite. Find what made it so, unless it was rounding or "
    "duplicate rows. To leave such matrices of a batch out, use numguard.safe_cholesky with "
    f"{INTO_MEAN} Without the mask, one that rounding can explain gets the least jitter that "
    "works, on which its inverse then depends; any other gets zeros."
)
SINGULAR_MATRIX = (
    "The matrix is singular. To leave such matrices of a batch out, use numguard.safe_inv or "
    f"numguard.safe_solve with {INTO_MEAN} If any of many solutions will do, torch.linalg.pinv "
    f"gives the least-squares one of least norm. {_NOISE}"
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
        "right there for any smooth loss. In place of torch.svd, pass full_matrices=False and take "
        "V = Vh.mT. If all that you need is the nearest 3 x 3 rotation, use "
        "numguard.safe_nearest_rotation; if the values, torch.linalg.svdvals.",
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
        "The matrix is singular, so its determinant has no logarithm. Index such matrices out "
        f"before the op. {_NOISE}",
    ),
    Rule(
        "rank-deficient factors",
        "linalg_qr linalg_lu linalg_lu_factor_ex",
        lambda seen: backward(seen) and singular(seen) and seen.kernel == "linalg_solve_triangular",
        "The matrix does not have full rank, and the gradient of {op} divides by its pivots. "
        "Remove the dependent columns, or index such matrices out before the op.",
    ),
    Rule(
        "root of a singular matrix",
        "linalg_matrix_sqrth linalg_polar",
        lambda seen: backward(seen) and singular(seen),
        "The matrix is singular, and there {op} has no finite slope. Index such matrices out "
        f"before the op. {_NOISE}",
    ),
    Rule(
        "singular reflector",
        "linalg_householder_product ormqr",
        divides_by_zero,
        "One I - tau v v^T is singular, and the gradient inverts it. For a reflection, use tau = "
        "2 / |v|^2, where v has its leading 1.",
    ),
)
