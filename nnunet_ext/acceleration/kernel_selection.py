"""The choice among equivalent GPU kernels for one operation on one shape.

Kernels are timed only inside ``autotune_kernels``, which the check before training enters. Other processes load its
selections, or take the first candidate, which is also the reference for the others.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

_HOST_HEAD_START_CYCLES = 2_000_000  # about a millisecond, so that a time excludes the launches
_TOLERANCE = 0.01  # relative; bfloat16 rounds to 0.004
_selections: dict[str, str] = {}
_timings: dict[str, dict[str, float]] | None = None


def run_selected_kernel(key: str, candidates: Mapping[str, Callable[[], Tensor]]) -> Tensor:
    """Run the candidate that is selected for ``key``, which names the operation and its shapes."""
    default = next(iter(candidates.values()))
    if _timings is not None and key not in _timings and len(candidates) > 1:
        _timings[key] = times = _time_correct_kernels(candidates, default())
        _selections[key] = min(times, key=times.__getitem__, default="")
    return candidates.get(_selections.get(key, ""), default)()


def _time_correct_kernels(candidates: Mapping[str, Callable[[], Tensor]], expected: Tensor) -> dict[str, float]:
    """Return the seconds of each candidate that runs and agrees with ``expected``, up to half-precision rounding."""
    times, tolerance = {}, _TOLERANCE * expected.norm(dtype=torch.float32)
    for name, kernel in candidates.items():
        with contextlib.suppress(Exception):  # A kernel may exceed this GPU's memory, or fail to compile for it.
            if kernel().sub_(expected).norm(dtype=torch.float32) <= tolerance:
                times[name] = measure_device_seconds(kernel)
    return times


@contextlib.contextmanager
def autotune_kernels() -> Iterator[dict[str, dict[str, float]]]:
    """Time all candidates of each operation that runs, and select the fastest. Yields seconds by key and candidate."""
    global _timings
    _timings = {}
    try:
        yield _timings
    finally:
        _timings = None


def get_selected_kernels() -> dict[str, str]:
    return dict(_selections)


def select_kernels(selections: Mapping[str, str]) -> None:
    _selections.update(selections)


def measure_device_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median time that the current GPU spends on ``function``, after one warm-up call."""
    function()
    times = []
    for _ in range(repeat_count):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HOST_HEAD_START_CYCLES)
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return statistics.median(times)
