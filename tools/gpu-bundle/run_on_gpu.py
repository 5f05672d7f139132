#!/usr/bin/env python3
"""Check and time attn's kernels on this machine's GPU, and write a report.

Needs nvcc and a CUDA driver. compute-sanitizer and PyTorch are used where they are present.
Exits 0 if every step that could run passed. To rehearse without a GPU:

    ./attn sim --gpu l4 -- python3 run_on_gpu.py
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ATTN = str(HERE / "attn")
SELFTEST = [ATTN, "selftest", "--variants", "selftest.yaml"]
# Each case lists the GPUs that it is for.
LIKE = {"80": "a100", "86": "a100", "87": "a100", "89": "l4", "90": "h100", "100": "h100"}
Json = dict[str, Any]


@dataclass(frozen=True)
class Step:
    name: str
    verdict: str  # passed, FAILED or not run
    seconds: float = 0.0
    detail: str = ""
    output: str = ""


class Runner:
    """Runs steps within one overall time limit, and keeps their logs."""

    def __init__(self, out: Path, seconds: float) -> None:
        self.out = out
        self.deadline = time.monotonic() + seconds
        self.steps: list[Step] = []

    def record(self, step: Step) -> Step:
        print(f"{step.verdict:8} {step.name} ({step.seconds:.0f} s) {step.detail}", flush=True)
        self.steps.append(step)
        return step

    def run(self, name: str, command: list[str], limit: float, expect: int = 0) -> Step:
        start = time.monotonic()
        limit = min(limit, self.deadline - start)
        if limit < 1:
            return self.record(Step(name, "FAILED", detail="no time was left"))
        process = subprocess.Popen(
            command,
            cwd=HERE,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, messages = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output, messages = process.communicate()
            messages += f"\nstopped after {limit:.0f} s"
        log = self.out / (re.sub(r"\W+", "-", name) + ".log")
        log.write_text(f"$ {' '.join(command)}\n{output}{messages}", encoding="utf-8")
        telling = messages if process.returncode and messages.strip() else output
        last = telling.strip().rpartition("\n")[2]
        verdict = "passed" if process.returncode == expect else "FAILED"
        detail = last if len(last) > 1 else ""
        return self.record(Step(name, verdict, time.monotonic() - start, detail, output))


def find_sanitizer(doctor: str) -> str | None:
    nvcc = re.search(r"CUDA \S+ at (.+), from", doctor)
    beside = nvcc and shutil.which("compute-sanitizer", path=str(Path(nvcc[1]).parent))
    return beside or shutil.which("compute-sanitizer")


def check(runner: Runner, like: str | None) -> None:
    """`like` is the GPU among those of the cases that has this one's instructions."""
    python = sys.executable
    runner.run("PTX corpus", [python, "ptx-corpus/run.py", "ptx-corpus"], 60)
    runner.run("selftest", SELFTEST, 120)
    # Each case compiles a kernel of its own, so the groups run side by side.
    cases = [python, "cases/check.py", "--attn", ATTN, "--hardware", "--timeout", "60"]
    groups = sorted(folder.name for folder in (HERE / "cases").iterdir() if folder.is_dir())
    gpu = ["--gpu", like] if like else []

    def run_group(group: str) -> Step:
        return runner.run(f"recorded {group} cases", [*cases, *gpu, f"cases/{group}"], 120)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run_group, groups))


def sanitize(runner: Runner, sanitizer: str | None, reserve: float) -> None:
    """Runs selftest under each tool, leaving `reserve` seconds for what follows."""
    for tool in ("memcheck", "racecheck"):
        name = f"selftest under {tool}"
        limit = min(60.0, runner.deadline - time.monotonic() - reserve)
        if sanitizer is None:
            runner.record(Step(name, "not run", detail="needs compute-sanitizer and a real GPU"))
        else:
            flags = ["--tool", tool, "--error-exitcode", "1", "--target-processes=application-only"]
            runner.run(name, [sanitizer, *flags, *SELFTEST, "--quick"], limit)


def bench(runner: Runner, name: str, arguments: list[str], simulated: bool) -> list[Json]:
    command = [ATTN, "bench", "--json", *arguments]
    if simulated:
        runner.run(f"{name} refuses the simulator", command, 90, expect=1)
        return []
    step = runner.run(name, command, 90)
    results: list[Json] = json.loads(step.output)["results"] if step.verdict == "passed" else []
    return results


def measure(runner: Runner, simulated: bool) -> list[Json]:
    """Our timings, each with PyTorch's for the same shape where there is one."""
    sweep = ["--variants", "sweep.yaml", "--sweep"]
    runner.run("selftest of the tile choices", [ATTN, "selftest", "--quick", *sweep], 90)
    timed = ["--variants", "bench.yaml", "--svg", str(runner.out / "bench.svg")]
    ours = bench(runner, "bench", timed, simulated) + bench(runner, "tile sweep", sweep, simulated)
    if not ours:
        return []
    timings = runner.out / "bench.json"
    distinct = {(result["kernel"], result["pass"], result["length"]): result for result in ours}
    results = [distinct[key] for key in sorted(distinct)]
    timings.write_text(json.dumps({"results": results}, indent=2), encoding="utf-8")
    if importlib.util.find_spec("torch") is None:
        runner.record(Step("PyTorch baselines", "not run", detail="PyTorch is not installed"))
    else:
        runner.run("PyTorch baselines", [sys.executable, "baselines.py", str(timings)], 120)
        results = json.loads(timings.read_text(encoding="utf-8"))["results"]
    return results


def speed_table(results: list[Json]) -> list[str]:
    def against(result: Json, backend: str) -> str:
        theirs = result.get(f"{backend}_milliseconds")
        return f"{theirs / result['milliseconds']:.2f}x" if theirs else "-"

    def of_copy(result: Json) -> str:
        share = result["share_of_copy"]
        return "-" if share is None else f"{share:.0%}"

    rows = [
        f"| {r['kernel']} | {r['pass']} | {r['batch']} | {r['length']} | {r['heads']} "
        f"| {r['tflops']:.0f} | {against(r, 'flash')} | {against(r, 'cudnn')} | {of_copy(r)} |"
        for r in results
    ]
    titles = "Kernel | Pass | Batch | Length | Heads | TFLOP/s | Against flash | Against cuDNN"
    head = [f"| {titles} | Of copy bandwidth |", "| --- " * 9 + "|"]
    return [*head, *rows] if rows else ["No speed was measured."]


def write_report(runner: Runner, doctor: str, simulated: bool, results: list[Json]) -> Path:
    where = "in the simulator, not on hardware" if simulated else "on hardware"
    lines = [f"# attn {where}", "", "```", doctor.rstrip(), "```", ""]
    lines += ["| Step | Verdict | Seconds | Detail |", "| --- " * 4 + "|"]
    lines += [f"| {s.name} | {s.verdict} | {s.seconds:.0f} | {s.detail} |" for s in runner.steps]
    lines += ["", *speed_table(results), ""]
    report = runner.out / "report.md"
    report.write_text("\n".join(lines), encoding="utf-8")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=HERE / "report", help="the report's folder")
    parser.add_argument("--seconds", type=float, default=470, help="the limit for the whole run")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(arguments.out.resolve(), arguments.seconds)

    doctor = runner.run("doctor", [ATTN, "doctor"], 60).output
    simulated = "(simulated)" in doctor
    if not re.search(r"^ok +GPU 0", doctor, re.MULTILINE):
        print(f"{doctor}error: there is no GPU to run on", file=sys.stderr)
        return 1
    number = re.search(r"^ok +GPU 0.*?sm_(\d+)", doctor, re.MULTILINE)
    check(runner, LIKE.get(number[1]) if number else None)
    sanitize(runner, None if simulated else find_sanitizer(doctor), reserve=200)
    results = measure(runner, simulated)
    print(f"wrote {write_report(runner, doctor, simulated, results)}")
    return int(any(step.verdict == "FAILED" for step in runner.steps))


if __name__ == "__main__":
    sys.exit(main())
