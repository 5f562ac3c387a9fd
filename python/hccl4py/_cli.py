"""The `hccl4py` command."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from collections.abc import Callable

from . import _backend, _bench, _core, _engine, _exercise, _info, _processes, _run, _selftest
from ._enums import HcclResult
from ._errors import HcclError


def _whole(least: int, most: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else 0
    if not 1 <= size <= 1 << 40:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 1M or 2G")
    return size


def _run_command(arguments: argparse.Namespace) -> int:
    command = arguments.module if arguments.module is not None else arguments.script
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        arguments.parser.error("give a script, or -m and a module")
    if arguments.module is not None:
        command = ["-m", *command, *arguments.script]
    elif not os.path.exists(command[0]):
        arguments.parser.error(f"there is no script {command[0]!r}")
    return _run.run(arguments.ranks, [sys.executable, *command], arguments.tag)


def _bench_command(arguments: argparse.Namespace) -> int:
    largest = arguments.maxbytes or max(arguments.minbytes, 64 << 20)
    if arguments.minbytes > largest:
        arguments.parser.error("-b is larger than -e")
    if not 1.01 <= arguments.stepfactor < math.inf:
        arguments.parser.error("-f must be at least 1.01")
    if arguments.root >= arguments.ranks:
        arguments.parser.error(f"-r is {arguments.root}, but there are {arguments.ranks} ranks")
    sizes = [arguments.minbytes]
    while (following := max(sizes[-1] + 1, round(sizes[-1] * arguments.stepfactor))) <= largest:
        sizes.append(following)
    return _bench.run(
        _bench.Options(
            arguments.operator,
            arguments.ranks,
            sizes,
            arguments.iters,
            arguments.warmup_iters,
            arguments.datatype,
            arguments.op,
            arguments.root,
            arguments.json,
        )
    )


def _check_table_command(arguments: argparse.Namespace) -> int:
    chip = arguments.chip or os.environ.get("HCCL4PY_CHIP", "").strip()
    try:
        facts = _engine.read_table(arguments.file, chip)
    except HcclError as error:
        name = HcclResult(error.result).name
        print(f"HcclResult={error.result} ({name}): {error.explanation}", file=sys.stderr)
        return 1
    verdict = f"valid for chip {chip}" if chip else "valid"
    print(f"{verdict}: {facts.ranks} rank(s) on {facts.servers} server(s)")
    return 0


def _sdk_command(_arguments: argparse.Namespace) -> int:
    print(_backend.SDK_PATH)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hccl4py", description="HCCL collectives for Python.")
    parser.add_argument("--version", action="version", version=f"hccl4py {_core.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    ranks = _whole(1, _processes.MOST_RANKS)

    def add(
        name: str, summary: str, action: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(action=action, parser=command)
        return command

    run = add("run", "start a Python program as several ranks on this machine", _run_command)
    run.add_argument("-n", "--ranks", type=ranks, required=True, help="the number of ranks")
    run.add_argument("--tag", action="store_true", help="start each line of output with its rank")
    run.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")

    add("info", "show the back end, why it was chosen, and what it offers", lambda _: _info.show())

    selftest = add(
        "selftest",
        "check every operator in every supported type",
        lambda a: _selftest.run(a.ranks, a.rank_table),
    )
    selftest.add_argument("-n", "--ranks", type=ranks, default=2, help="the number of ranks (2)")
    selftest.add_argument(
        "--rank-table", metavar="FILE", help="use this table, not a generated one"
    )

    bench = add("bench", "time an operator over a range of sizes", _bench_command)
    bench.add_argument(
        "operator",
        nargs="?",
        default="all_reduce",
        choices=_exercise.OPERATORS,
        metavar="operator",
        help="one of %(choices)s (all_reduce)",
    )
    bench.add_argument("-p", "--ranks", type=ranks, default=2, help="the number of ranks (2)")
    bench.add_argument("-b", "--minbytes", type=_size, default=8, help="the first size (8)")
    bench.add_argument("-e", "--maxbytes", type=_size, help="the last size (64M)")
    bench.add_argument(
        "-f", "--stepfactor", type=float, default=2, help="the factor between sizes (2)"
    )
    bench.add_argument("-n", "--iters", type=_whole(1), default=20, help="timed calls (20)")
    bench.add_argument(
        "-w", "--warmup_iters", type=_whole(0), default=10, help="untimed calls (10)"
    )
    bench.add_argument(
        "-d",
        "--datatype",
        choices=_exercise.TYPES,
        default="fp32",
        metavar="TYPE",
        help="one of %(choices)s (fp32)",
    )
    bench.add_argument(
        "-o", "--op", choices=_exercise.OPS, default="sum", help="the reduce operation (sum)"
    )
    bench.add_argument("-r", "--root", type=_whole(0), default=0, help="the root (0)")
    bench.add_argument("--json", action="store_true", help="print JSON in place of a table")

    table = add("check-table", "judge a rank table without starting a job", _check_table_command)
    table.add_argument("file")
    table.add_argument(
        "--chip", choices=("a2", "a3", "950"), type=str.lower, help="be as strict as this chip"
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
