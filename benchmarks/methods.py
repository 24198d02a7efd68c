"""Run every method on one model, and print a Markdown table of bits per weight, KL and time.

python benchmarks/methods.py MODEL --calibration TEXT... --text TEXT... [--windows N] [--effort E] [--programs P...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import lookatmyquant

PROGRAMS = [
    *("rtn(4, 64)", "gptq(4, 64)", "awq(4, 64)", "mxfp4", "nvfp4", "IQ4_NL", "lloyd_max(4)", "quip(4)", "qtip(4)"),
    *("quip(2)", "qtip(2)", "magnitude(0.5)", "wanda(0.5)", "sparsegpt(0.5)", "svd(256)", "svd_llm(256)"),
    "slicegpt(0.75)",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, nargs="+", required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--programs", nargs="+", default=PROGRAMS)
    given = parser.parse_args()

    print("| Program | Bits per weight, layers | Whole model | MB | KL | Seconds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.lamq")
        for program in given.programs:
            start = time.perf_counter()
            result = lookatmyquant.run(
                given.model, program=program, output=path, calibration=given.calibration, effort=given.effort
            )
            seconds = time.perf_counter() - start
            kl = lookatmyquant.eval(given.model, [path], text=given.text, windows=given.windows).files[0].kl
            sizes = f"{result.matrix_bits_per_weight:.2f} | {result.bits_per_weight:.2f} | {result.bytes / 1e6:.0f}"
            print(f"| `{program}` | {sizes} | {kl:.4f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
