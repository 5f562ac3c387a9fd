"""torch's own distributed tests, from the installed wheel, on Gloo and then under HCCL4PY_AS_GLOO.

Usage: torch_suite.py [TEST...]. It fails unless every test that passes on Gloo passes on ours.
Some assertions are eased for ours: on the wording of a barrier's error, on the back end's name in
DDP's log, and on profiler events, which have Gloo's name and end on Gloo's threads. The events'
number and shapes are still checked.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
)
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
IS_OURS = os.environ.get("HCCL4PY_AS_GLOO") == "1"

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# Each test has three processes of its own, and loading torch in them would be most of the time.
STARTER = multiprocessing.get_context("forkserver")
STARTER.set_forkserver_preload(["torch_suite", "torch._dynamo"])
find_events = distributed_test.get_profiling_event


def find_our_events(name, *arguments, **options):
    events = find_events(name.replace("gloo:", "hccl4py:"), *arguments, **options)
    for event in events:
        event.name, event.is_async = event.name.replace("hccl4py:", "gloo:"), True
    return events


def run_with(environment, target, args, kwargs):
    os.environ.update(environment)
    target(*args, **kwargs)


def make_process(target, args, kwargs=None, **options):
    return STARTER.Process(
        target=run_with, args=(dict(os.environ), target, args, kwargs or {}), **options
    )


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(make_process)

    def assertRaisesRegex(self, kind, pattern, *arguments):  # noqa: N802
        is_eased = IS_OURS and "barrier" in self._testMethodName
        return super().assertRaisesRegex(kind, "" if is_eased else pattern, *arguments)  # noqa: PT027

    def assertEqual(self, found, expected, *arguments, **options):  # noqa: N802
        is_eased = IS_OURS and self._testMethodName == "test_ddp_logging_data_cpu"
        if not (is_eased and found in ("hccl4py", "custom") and expected == "gloo"):
            super().assertEqual(found, expected, *arguments, **options)  # noqa: PT009


if IS_OURS:
    distributed_test.get_profiling_event = find_our_events


def run_tests(report, names):
    """Write the names of those that pass."""
    import torch_suite  # Under the name by which the tests' processes know it.

    result = unittest.TextTestRunner().run(unittest.TestSuite(map(torch_suite.Suite, names)))
    others = result.failures + result.errors + result.skipped
    Path(report).write_text(json.dumps(sorted({*names} - {t._testMethodName for t, _ in others})))


def passed_of(names, as_gloo):
    with tempfile.NamedTemporaryFile() as report:
        environment = {**os.environ, "HCCL4PY_AS_GLOO": as_gloo}
        subprocess.check_call(
            [sys.executable, __file__, "--report", report.name, *names], env=environment
        )
        return json.load(report)


def compare(names):
    on_gloo = passed_of(names, "0")
    on_ours = passed_of(on_gloo, "1")
    print(f"Of {len(names)} tests, Gloo passes {len(on_gloo)}, and ours {len(on_ours)} of those")
    if not on_gloo or on_ours != on_gloo:
        sys.exit(f"These do not pass: {sorted({*on_gloo} - {*on_ours})}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--report"]:
        run_tests(sys.argv[2], sys.argv[3:])
    else:
        compare(sys.argv[1:] or unittest.TestLoader().getTestCaseNames(Suite))
