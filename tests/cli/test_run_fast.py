"""`numguard run --fast` runs untraced up to the first bad step, and then traces its replay."""

import json
import signal
import textwrap

import pytest

HEADER = """\
import atexit, math, sys
import numpy as np, torch

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", enabled=False)
traced = []
atexit.register(lambda: print(traced[:1], bool(model.weight.isfinite().all())))

def loss_of(index, depth):
    if torch._C._len_torch_dispatch_stack():
        traced.append(int(index))
    return (model(torch.ones(2)) / depth).square().mean()  # origin

def learn(index, depth):
    optimizer.zero_grad()
    scaler.scale(loss_of(index, depth)).backward()
    scaler.step(optimizer)
    scaler.update()

def loader(bad, size=40, **options):
    samples = [(at, np.float32(at != bad)) for at in range(size)]
    return torch.utils.data.DataLoader(samples, **options)

"""
FOUND = {  # the loop, and the first index that is traced
    "at step 5,000": ("for batch in loader(4999, 5010): learn(*batch)", 4999),
    "shuffled by workers": (
        "for batch in loader(7, shuffle=True, num_workers=1): learn(*batch)",
        7,
    ),
    "the last of an epoch": ("for batch in loader(39): learn(*batch)", 39),
    "with a scaler": (
        """
        scaler = torch.amp.GradScaler("cpu")
        for batch in loader(7): learn(*batch)
        """,
        7,
    ),
    "accumulated": (
        """
        for count, batch in enumerate(loader(9)):
            loss_of(*batch).backward()
            if count % 4 == 3:
                optimizer.step(), optimizer.zero_grad()
        """,
        8,
    ),
    "in a closure, and a batch ahead": (
        """
        batches = iter(loader(7))
        ahead = next(batches)
        for following in batches:
            optimizer.step(lambda: (optimizer.zero_grad(), loss_of(*ahead).backward()))
            ahead = following
        """,
        8,
    ),
    "with no loader, from random numbers": (
        """
        rng = np.random.default_rng(0)
        for step in range(3000):
            index = rng.integers(1000)
            learn(index, float(index != 5))
        """,
        5,
    ),
    "with no loader, when it recurs": ("for step in range(50): learn(step, step % 20 != 19)", 20),
}


def run(run_script, body, *options):
    return run_script(HEADER + textwrap.dedent(body), "--fast", *options)


@pytest.mark.parametrize("case", FOUND)
@pytest.mark.sample(4)
def test_the_line_is_named_with_the_weights_kept(run_script, case):
    body, first_traced = FOUND[case]
    result = run(run_script, body)
    assert result.returncode == 1 and "# origin" in result.stderr, result.stderr
    assert result.stderr.splitlines()[-1].startswith("numguard: found harm from div at train.py:14")
    assert result.stdout == f"[{first_traced}] True\n" and "Traceback" not in result.stderr
    assert ("after 4,999 optimizer steps" in result.stderr) == (first_traced == 4999)
    assert "a batch ahead" not in case or "after 7 optimizer steps" in result.stderr


def test_a_healthy_run_is_the_plain_one_and_stays_compiled(python):
    body = """
        calls = []
        def backend(graph, inputs):
            return lambda *args: calls.append(1) or graph(*args)
        model, scaler = torch.compile(model, backend=backend), torch.amp.GradScaler("cpu", 2.0**127)
        for index, depth in loader(-1, shuffle=True):
            learn(index, depth / 100)
        print(len(calls), scaler.get_scale(), model.weight.tolist(), torch.rand(()).item())
    """
    files = {"train.py": HEADER + textwrap.dedent(body)}
    plain, fast = (
        python("train.py", files=files),
        python("-m", "numguard", "run", "--fast", "train.py"),
    )
    assert (fast.returncode, fast.stdout) == (0, plain.stdout) and plain.stdout.startswith("40 ")
    assert fast.stderr.startswith("numguard: found no harm; traced 0 ops")


UNEXPLAINED = {
    "step 8 was bad, but its eager replay was clean": """
        glitches = [0.0]
        for index, depth in loader(-1):
            learn(index, glitches.pop() if index == 7 and glitches else depth)
        sys.exit("it ran on")
    """,
    "step 8 was bad, but the fault did not recur": "for at in range(12): learn(at, at != 7)",
    "step 8 was bad, and its batch was changed in place": """
        for index, depth in loader(7):
            learn(index, depth.mul_(2))
    """,
    "step 8 was bad, but the script ended: run it with --start 7": """
        for _, batch in zip(range(8), loader(7)):
            learn(*batch)
    """,
    "step 8 was bad, and the script failed during its replay": """
        for count, batch in enumerate(loader(7)):
            count < 8 or sys.exit(1)
            learn(*batch)
    """,
    "the weights were bad before step 2: run it with --start 0": """
        optimizer.param_groups[0]["lr"] = math.inf
        for batch in loader(-1): learn(*batch)
    """,
    "the weights were bad before step 1: run it with --start 0": """
        model.bias.data.fill_(math.inf)
        for at in range(3):
            model(torch.ones(2)).tanh().backward(), optimizer.step()
    """,
    "the weights were bad at the end: run it with --start 0": """
        def main(optimizer):
            for rate in (0.1, math.inf):
                optimizer.param_groups[0]["lr"] = rate
                model(torch.ones(2)).backward(), optimizer.step()
        main(torch.optim.SGD(model.parameters()))
    """,
    "step 1 spoilt the weights: run it with --start 0": """
        optimizer = torch.optim.LBFGS(model.parameters(), math.inf)
        def closure():
            (loss := loss_of(0, 1)).backward()
            return loss
        optimizer.step(closure)
    """,
    "a loss was not finite, but the eager replay of the script was clean": """
        spoil = torch.compile(torch.sum, backend=lambda graph, _: lambda x: [graph(x)[0] / 0])
        spoil(model.weight).backward()
    """,
}


@pytest.mark.parametrize("said", UNEXPLAINED)
def test_a_bad_step_with_no_origin_is_still_a_failure(run_script, tmp_path, said):
    result = run(run_script, UNEXPLAINED[said], "--json", "found.json")
    assert result.returncode == 1 and result.stderr.startswith(f"numguard: {said}"), result.stderr
    assert json.loads((tmp_path / "found.json").read_text())["bad_step"].startswith(said)


def test_a_buffer_that_the_bad_step_spoilt_is_put_back_for_the_replay(run_script):
    body = """
        model.register_buffer("mean", torch.zeros(()))
        atexit.register(lambda: print(model.mean.item()))
        for index, depth in loader(5):
            centre = model.mean.clone()
            model.mean.add_((inverse := 1 / depth).sum())  # the line
            model((centre + inverse).expand(2)).backward()
            optimizer.step(), optimizer.zero_grad()
    """
    result = run(run_script, body)
    assert "# the line" in result.stderr and "--fast" not in result.stderr, result.stderr
    assert result.stdout.startswith("5.0\n")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_came_bad_is_traced_to_its_line(run_script, workers):
    body = f"""
        class Points(torch.utils.data.Dataset):
            def __len__(self): return 12
            def __getitem__(self, at):
                return np.ones(2, "f") / np.float32(at != 7)
        for points in torch.utils.data.DataLoader(Points(), 2, shuffle=True, num_workers={workers}):
            model(points).sum().backward(), optimizer.step(), optimizer.zero_grad()
    """
    result = run(run_script, body)
    assert "dataset[7] of Points" in result.stderr, result.stderr
    assert "found harm from numpy.divide at train.py:30" in result.stderr


def test_a_value_from_before_the_trace_is_not_blamed_on_its_reader(run_script):
    result = run(run_script, "depth = torch.zeros(()) / 0\nfor at in range(3): learn(at, depth)")
    assert "run it without --fast to name that line" in result.stderr.splitlines()[-1]


def test_a_crash_names_its_line_and_what_to_do(run_script):
    result = run(run_script, "import os, signal\nos.kill(os.getpid(), signal.SIGSEGV)")
    assert result.returncode == -signal.SIGSEGV and 'train.py", line 27' in result.stderr
    assert "died of a signal" in result.stderr and "without --fast" in result.stderr


def test_the_batches_of_an_evaluation_are_neither_kept_nor_replayed(run_script):
    body = """
        import weakref
        alive, most = weakref.WeakValueDictionary(), 0
        for index, depth in loader(3):
            learn(index, depth)
            for batch in loader(-1) if index < 3 else ():
                alive[id(batch[0])] = batch[0]
                most = max(most, len(alive))
            assert most <= 6, most
    """
    result = run(run_script, body)
    assert result.stdout == "[3] True\n" and "found harm from div" in result.stderr, result.stderr


def test_a_script_that_fails_by_itself_is_told_where_to_start(run_script):
    result = run(run_script, "for at in range(9): learn(at, 1)\nassert False")
    assert result.returncode == 1 and "with --start 9 in place of --fast" in result.stderr


@pytest.mark.exhaustive
def test_a_spawned_child_is_checked_too(run_script):
    body = """
        def work(rank):
            for batch in loader(7): learn(*batch)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=1)
    """
    result = run(run_script, body)
    assert result.returncode == 1 and "found harm from div" in result.stderr, result.stderr


def test_start_is_refused_beside_it(run_script):
    result = run(run_script, "", "--start", "3")
    assert result.returncode == 2 and "takes no --start" in result.stderr
