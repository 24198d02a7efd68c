"""Set the project up in .venv if need be, then run one of its programs.

python start.py lamq compile HuggingFaceTB/SmolLM2-135M-Instruct --like Q4_K_M -o smol.gguf
python start.py pytest
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "installed"  # written last, so an interrupted install is run again
PROGRAMS = ("lamq", "pytest", "ruff", "mypy", "lint-imports")
CPU_TORCH = "torch==2.13.0+cpu"
# So that no compiler is needed. Three of lm-eval's dependencies come only as source, which is plain Python.
WHEELS_ONLY = ("--only-binary", ":all:", "--no-binary", "rouge-score,sqlitedict,word2number")
PIP_INSTALL = (PYTHON, "-m", "pip", "install", *WHEELS_ONLY)


def run(*command: object) -> None:
    """Its output goes to standard error, which leaves standard output to the program that was asked for."""
    subprocess.run([str(word) for word in command], cwd=ROOT, stdout=sys.stderr, check=True)


def works(*command: object) -> bool:
    try:
        return subprocess.run([str(word) for word in command], capture_output=True).returncode == 0
    except OSError:
        return False


def install(extras: str) -> None:
    project = "--editable", f".{extras}"
    if not works(PYTHON, "-m", "pip", "--version"):
        run(sys.executable, "-m", "venv", VENV)
    # Only on Linux does the usual torch wheel bring gigabytes of CUDA with it.
    if sys.platform != "linux" or works("nvidia-smi", "--list-gpus"):
        run(*PIP_INSTALL, *project)
    elif works(*PIP_INSTALL, "--no-deps", CPU_TORCH):
        run(*PIP_INSTALL, CPU_TORCH, *project)
    else:
        print(f"pip could not install {CPU_TORCH}, so uv will fetch PyTorch's CPU build.", file=sys.stderr)
        run(*PIP_INSTALL, "uv>=0.8")
        run(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, "--torch-backend", "cpu", *WHEELS_ONLY, *project)


def set_up(extras: str) -> None:
    # An editable install records where the project is, so a moved folder counts as a change.
    state = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).digest()
    if STAMP.is_file() and STAMP.read_bytes().startswith(state + extras.encode()):
        return
    print(f"Installing into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    STAMP.unlink(missing_ok=True)
    install(extras)
    STAMP.write_bytes(state + extras.encode())


def main(arguments: list) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before anything has checked the version)
        sys.exit(f"This is Python {sys.version.split()[0]}. Run start.py with 3.11 or later.")
    if not arguments or arguments[0] not in PROGRAMS:
        print(f"{__doc__}\nThe programs are {', '.join(PROGRAMS)}.", file=sys.stderr)
        return 2
    try:
        set_up("" if arguments[0] == "lamq" else "[dev]")
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed at `{' '.join(error.cmd)}`. Fix the cause shown above and run this again.")
    program = BIN / (arguments[0] + PYTHON.suffix)
    if not program.is_file():
        sys.exit(f"{arguments[0]} is missing from {BIN}. Delete {VENV} and run this again.")
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    command = [str(program), *arguments[1:]]
    if os.name == "nt":  # where exec neither waits nor passes the exit status on
        return subprocess.call(command)
    os.execv(program, command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
