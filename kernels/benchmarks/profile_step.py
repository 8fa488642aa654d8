"""Where one training step's time goes: to which GPU kernels, and where the GPU waits for the host.

python profile_step.py COMMAND FLAGS...     as for rmkit, with --max-steps 5 or more; the fifth step is profiled
"""

from collections import Counter
from itertools import pairwise
from unittest import mock

import torch

from rmkit.cli import main
from rmkit.training.loop import Loop

unprofiled = Loop._step


def short(name: str) -> str:
    return name.replace("void ", "").replace("at::native::", "").replace("(anonymous namespace)::", "")[:64]


def profiled(loop: Loop, step: int) -> dict[str, float]:
    if step != 5:
        return unprofiled(loop, step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        row = unprofiled(loop, step)
    events = (event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA")
    spans = sorted((event.start_ns() / 1e6, event.end_ns() / 1e6, short(event.name())) for event in events)
    busy, calls = Counter[str](), Counter(name for *_, name in spans)
    for start, end, name in spans:
        busy[name] += end - start
    print(f"The step took {row['seconds']:.3f} s, and the GPU was busy for {busy.total() / 1e3:.3f} s.")
    for name, milliseconds in busy.most_common(30):
        print(f"{milliseconds:7.1f} ms {calls[name]:5} x {name}")
    waits = [(after[0] - before[1], before[1] - spans[0][0], after[2]) for before, after in pairwise(spans)]
    print(f"It waited {sum(wait for wait, *_ in waits if wait < 2):.0f} ms in gaps of under 2 ms, and:")
    for wait, at, name in waits:
        if wait >= 2:
            print(f"{wait:7.1f} ms at {at:5.0f} ms, for {name}")
    return row


if __name__ == "__main__":
    with mock.patch.object(Loop, "_step", profiled):
        main()
