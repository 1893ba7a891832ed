"""A skip can hide a failure, so one that is not listed here fails the run."""

import pytest

# What the skip says, and why that is all right.
ALLOWED = {
    "uses what this torch does not have": "marked `torch_from`, and run beside the newest torch",
    "this torch does not know that GPU": "the oldest torch came before Blackwell",
    "needs typing.get_overloads": "Python 3.10 lacks it, and the newest Python runs the test",
    "needs a CUDA build on a machine without a driver": "CI is one, and cannot skip it",
    "this system has no low mappings": "only Linux on x86-64 has MAP_32BIT",
}


def pytest_addoption(parser):
    parser.addoption(
        "--any-skip", action="store_true", help="allow every skip, as where packages are missing"
    )


def judged(report, config):
    if report.skipped and not config.getoption("any_skip"):
        is_xfail = vars(report).pop("wasxfail", None) is not None
        reason = "xfail" if is_xfail else report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in ALLOWED:
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that tests/skips.py does not list: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)
