"""Plays `attn` on a machine with an H100, for the tests of the GPU bundle's scripts."""

import json
import os
import subprocess
import sys
from pathlib import Path

WORDS = sys.argv[1:]


def file_after(flag: str) -> Path:
    return Path(WORDS[WORDS.index(flag) + 1])


def timing(kernel: str, length: int) -> dict[str, object]:
    call: dict[str, object]
    call = {"dtype": "bf16", "head_dim": 64, "layout": "dense", "mask": "none", "pass": "forward"}
    if length == 6:
        call |= {"dtype": "f16", "pass": "backward", "deterministic": False}
    figures = {"milliseconds": 1.0, "tflops": 500.0, "share_of_copy": None}
    return {"kernel": kernel, "batch": 1, "length": length, "heads": 1, **call, **figures}


def main() -> int:
    is_wrong = "selftest.yaml" in WORDS
    if WORDS[0] == "doctor":
        print(f"ok  toolkit  CUDA 13.0 at {Path(__file__).resolve().with_name('nvcc')}, from PATH")
        print("ok  GPU 0    NVIDIA H100, sm_90")
    elif WORDS[0] == "bench":
        kernel = "other_tile" if "--sweep" in WORDS else "wrong"
        partial = file_after("--out").with_suffix(".partial")
        partial.write_text(json.dumps({"results": [timing(kernel, n) for n in range(1, 7)]}))
        partial.replace(file_after("--out"))
        if "--svg" in WORDS:
            file_after("--svg").write_text("<svg/>")
    elif is_wrong:
        # More than a report may hold.
        print(("x" * 8000 + "\n") * 2200 + "FAIL  wrong  its output is wrong")
    stalls = os.environ["STALLS"]
    if stalls in WORDS or any(f"/{stalls}/" in word for word in WORDS):
        subprocess.run(["sleep", "1000"], check=False)
    return int(is_wrong)


sys.exit(main())
