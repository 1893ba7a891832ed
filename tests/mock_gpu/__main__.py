"""Usage: python -m tests.mock_gpu COMMAND...

Runs a command, and all that it starts, on two mock GPUs. The first call compiles them.
"""

import os
import sys
from pathlib import Path

from tests import native

if len(sys.argv) < 2:
    sys.exit(__doc__)
if not (native.folder_of("torch").parent / "nvidia/cu13").is_dir():
    sys.exit("the mock GPU needs torch's CUDA 13 build, as `pip install torch` gives on Linux")
native.build("mock_gpu")
paths = [Path(__file__).parent / "site", native.ROOT, os.environ.get("PYTHONPATH")]
os.environ.update(
    LD_PRELOAD=str(native.FOLDER / "mocked/libcuda.so.1"),
    PYTHONPATH=os.pathsep.join(str(each) for each in paths if each),
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    TORCH_DISABLE_NATIVE_JIT="1",
)
os.execvp(sys.argv[1], sys.argv[1:])
