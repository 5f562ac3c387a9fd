"""The `hccl4py` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .. import _backend, _core, _trace
from .._errors import HcclError
from .._launch import run
from .._npu import loading
from . import bench, check_table, info, selftest, status
from .arguments import CHIPS, rank_count, seconds, size, whole


def _add_rehearsal_arguments(command: argparse.ArgumentParser, is_required: bool) -> None:
    command.add_argument(
        "--chip",
        choices=CHIPS,
        type=str.lower,
        required=is_required,
        help="rehearse this chip on CPUs, torch_npu's programs too",
    )
    command.add_argument(
        "--memory", type=size, metavar="SIZE", help="each device's memory, such as 32G (the chip's)"
    )
    command.add_argument(
        "--races",
        choices=("error", "warn", "off"),
        help="what to do when two streams use the same memory in no order (error)",
    )


def _rehearsal_variables(arguments: argparse.Namespace) -> dict[str, str]:
    options = {"HCCL4PY_DEVICE_MEMORY": arguments.memory, "HCCL4PY_RACES": arguments.races}
    chosen = {name: str(value) for name, value in options.items() if value is not None}
    if not arguments.chip:
        if chosen:
            arguments.parser.error("--memory and --races need --chip")
        return {}
    if importlib.util.find_spec("torch_npu") is not None:
        _check_start_up_hook(arguments.parser, "rehearsing torch_npu")
    return {**loading.environment(arguments.chip), **chosen}


def _rehearse_command(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        arguments.parser.error("give a command, such as: python train.py")
    if shutil.which(command[0]) is None:
        hint = f"; try: python {command[0]}" if command[0].endswith(".py") else ""
        arguments.parser.error(f"there is no command {command[0]!r}{hint}")
    for inherited in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(inherited, signal.SIG_DFL)
    os.execvpe(command[0], command, {**os.environ, **_rehearsal_variables(arguments)})


def _add_run_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s -n RANKS [options] (script.py | -m module) [arguments]"
    command.add_argument(
        "-n", "-np", "--ranks", type=rank_count, required=True, help="the number of ranks"
    )
    command.add_argument(
        "--tag", action="store_true", help="start each line of output with its rank"
    )
    _add_rehearsal_arguments(command, is_required=False)
    command.add_argument(
        "--as-gloo", action="store_true", help="serve torch.distributed wherever it asks for Gloo"
    )
    command.add_argument(
        "--grace",
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long ranks get to end after a signal, before they are killed (30)",
    )
    command.add_argument(
        "--max-failures",
        type=whole(0),
        default=0,
        metavar="N",
        help="let the others go on if up to N ranks fail, for a program that shrinks (0)",
    )
    command.add_argument(
        "--trace", type=Path, metavar="FILE", help="write a timeline, and print a summary"
    )
    command.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    command.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def _check_start_up_hook(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Without it, the ranks would not look at our variables."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(Path(folder, "hccl4py_startup.pth").exists() for folder in folders):
        parser.error(
            f"{purpose} needs hccl4py installed in this Python's site-packages, and not only on "
            "PYTHONPATH"
        )


def _run_command(arguments: argparse.Namespace) -> int:
    command = arguments.module if arguments.module is not None else arguments.script
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        arguments.parser.error("give a script, or -m and a module")
    if arguments.module is not None:
        command = ["-m", *command, *arguments.script]
    elif not os.path.exists(command[0]):
        hint = "; leave the interpreter out" if command[0].startswith("python") else ""
        arguments.parser.error(f"there is no script {command[0]!r}{hint}")
    options = run.Options(
        arguments.ranks,
        [sys.executable, *command],
        arguments.tag,
        arguments.grace,
        arguments.max_failures,
        _rehearsal_variables(arguments),
    )
    if arguments.as_gloo:
        _check_start_up_hook(arguments.parser, "--as-gloo")
        options.environment["HCCL4PY_AS_GLOO"] = "1"
    if arguments.trace is None:
        return run.run(options)
    # `--trace train.py data` has left the file out, and must not cost the script.
    if arguments.trace.suffix == ".py":
        arguments.parser.error(f"--trace would overwrite {arguments.trace}; give it a .json file")
    arguments.trace.open("a").close()
    with tempfile.TemporaryDirectory(prefix="hccl4py-trace-") as directory:
        options.environment["HCCL4PY_TRACE"] = directory
        exit_status = run.run(options)
        summary = _trace.merge(Path(directory), arguments.trace, latest_job_only=False)
    print(f"hccl4py: {summary}", file=sys.stderr)
    return exit_status


def _trace_command(arguments: argparse.Namespace) -> int:
    if not any(path.name.endswith(_trace.files.SUFFIX) for path in arguments.directory.iterdir()):
        arguments.parser.error(
            f"{arguments.directory} has no trace files; run the job with HCCL4PY_TRACE set to it"
        )
    output = arguments.output or arguments.directory / "trace.json"
    print(_trace.merge(arguments.directory, output, latest_job_only=True))
    return 0


def _sdk_command(_arguments: argparse.Namespace) -> int:
    print(_backend.SDK_PATH)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hccl4py", description="HCCL collectives for Python.")
    parser.add_argument("--version", action="version", version=f"hccl4py {_core.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(
        name: str, summary: str, action: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(action=action, parser=command)
        return command

    command = add("run", "start a Python program as several ranks on this machine", _run_command)
    _add_run_arguments(command)

    command = add("rehearse", "run any command as if this machine had NPUs", _rehearse_command)
    command.usage = "%(prog)s --chip CHIP [options] command [arguments]"
    _add_rehearsal_arguments(command, is_required=True)
    command.add_argument("command", nargs=argparse.REMAINDER, help="such as torchrun or pytest")

    command = add(
        "status",
        "show what your live jobs on this machine are waiting for",
        lambda a: status.show(a.pid, a.json),
    )
    command.add_argument(
        "pid", type=whole(1), nargs="?", help="only the job of this rank or launcher"
    )
    command.add_argument("--json", action="store_true", help="print JSON, with the recent calls")

    command = add("trace", "make a timeline of the files in HCCL4PY_TRACE", _trace_command)
    command.add_argument("directory", type=Path, help="the folder that HCCL4PY_TRACE named")
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where to write (trace.json in that folder)",
    )

    add("info", "show the back end, why it was chosen, and what it offers", lambda _: info.show())

    command = add(
        "selftest",
        "check every operator in every supported type",
        lambda a: selftest.run(a.ranks, a.rank_table),
    )
    command.add_argument(
        "-n",
        "--ranks",
        type=rank_count,
        help="with no launcher, the number of ranks (every NPU, or else 2)",
    )
    command.add_argument("--rank-table", metavar="FILE", help="use this table, not a generated one")

    command = add("bench", "time an operator over a range of sizes", bench.run)
    bench.add_arguments(command)

    command = add(
        "check-table",
        "judge a rank table without starting a job",
        lambda a: check_table.run(a.file, a.chip),
    )
    command.add_argument("file")
    command.add_argument(
        "--chip", choices=CHIPS, type=str.lower, help="be as strict as this chip (this machine's)"
    )

    add("sdk", "print the directory of the C SDK, for ASCEND_HOME_PATH", _sdk_command)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return the status to exit with."""
    arguments = _make_parser().parse_args(argv)
    try:
        return int(arguments.action(arguments))
    except BrokenPipeError:
        # Python would otherwise fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (HcclError, OSError) as error:
        print(f"hccl4py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
