import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
# The most shared memory of a thread block, from the CUDA programming guide: A100, RTX 30 series and H100.
SHARED_KIB = {80: 163, 86: 99, 90: 227}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_triton_kernels_compile_within_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    limit = SHARED_KIB[capability] * 1024
    command = [sys.executable, "-m", "tests.acceleration.compile_kernels", str(capability), str(limit)]
    results = json.loads(subprocess.run(command, env=environment, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
    sources = "".join(path.read_text() for path in (ROOT / "nnunet_ext/acceleration/ops/triton").glob("*.py"))
    assert {name for name, _, _ in results} == set(re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE))
    assert [name for name, shared_bytes, _ in results if shared_bytes > limit] == []
    assert all(uses_tensor_cores for name, _, uses_tensor_cores in results if name.startswith("_convolve"))
