"""Starts measuring processes, and prints their figures."""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

MB = 1e6


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.environments = {"tfra": options.peer, "fbgemm": options.fbgemm}

    def __call__(
        self,
        module: str,
        *arguments: object,
        ranks: int = 1,
        library: str = "ours",
        link: Any = None,
    ) -> Any:
        tools = (self.environments.get(library) or Path(sys.prefix)).absolute() / "bin"
        launcher = [tools / "horovodrun", "--gloo", "-np", ranks] if ranks > 1 else []
        launcher = link.launcher(tools / "horovodrun", ranks) if link else launcher
        command = [*launcher, tools / "python", "-m", f"benchmarks.{module}", *arguments]
        print(f"{module} {' '.join(map(str, arguments))}, {ranks} rank(s)", file=sys.stderr)
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode or not (result := re.search("RESULT (.*)", done.stdout)):
            sys.exit(f"It failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
        return json.loads(result[1])


def table(header: str, rows: Iterable[Sequence[object]]) -> None:
    columns = header.split(" | ")
    lines = [columns, ["---"] * len(columns), *rows]
    print("\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)
