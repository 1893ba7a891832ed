"""`numguard run` follows a script into the processes that it starts."""

import textwrap

import pytest

HEADER = """\
import concurrent.futures, multiprocessing, os, subprocess, sys, time
import numpy as np, torch

def work(depth):
    ratio = torch.ones(2, requires_grad=True) / depth  # origin
    ratio.sum().backward()

class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.ones(2, np.float32) / np.float32(index != 4)  # origin

if __name__ == "__main__":
"""
STARTS = {
    "torch's spawn": "torch.multiprocessing.spawn(work, nprocs=2)",
    "a pool that would wait for ever": """
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, [1, 0])
    """,
    "an executor": "concurrent.futures.ProcessPoolExecutor(1).submit(work, 0).result()",
    "a child that nobody joins": """
        multiprocessing.get_context("forkserver").Process(target=work, args=[0]).start()
    """,
    "os.fork": """
        if os.fork() == 0:
            work(0)
        os.wait()
    """,
    "a spawned loader": """
        loader = torch.utils.data.DataLoader(
            Pictures(), 2, num_workers=1, multiprocessing_context="spawn"
        )
        for batch in loader:
            torch.nn.Linear(2, 1)(batch).sum().backward()
    """,
}


def script(body):
    return HEADER + textwrap.indent(textwrap.dedent(body), "    ")


@pytest.mark.parametrize("start", STARTS)
def test_a_childs_harm_is_reported_once_and_ends_the_run(run_script, start):
    result = run_script(script(STARTS[start]))
    assert result.returncode == 1 and result.stderr.count("\nnumguard: ") == 2, result.stderr
    assert "# origin" in result.stderr and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("numguard: found harm from ")
    assert ("dataset[4]" in result.stderr) == (start == "a spawned loader")


def test_healthy_children_are_counted_and_others_are_named(run_script):
    body = """
        child = multiprocessing.get_context("fork").Process(target=work, args=[1])
        child.start()
        child.join()
        subprocess.run([sys.executable, "-c", "print('hello')"])
        sys.exit(child.exitcode)
    """
    result = run_script(script(body))
    assert (result.returncode, result.stdout) == (0, "hello\n")
    (closing,) = result.stderr.splitlines()
    assert "found no harm" in closing and "in 2 processes" in closing
    assert "could not follow the process 'python" in closing


def test_keeping_going_in_a_child_that_is_then_killed(run_script):
    body = """
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, [0, 0, 1])
        print("finished")
    """
    result = run_script(script(body), "--keep-going")
    assert (result.returncode, result.stdout) == (1, "finished\n")
    assert result.stderr.count("div made +inf") == 1
