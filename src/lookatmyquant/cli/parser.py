"""The command's arguments, named as the API's parameters are. An option that is not given takes the API's default."""

import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError
from typing import Any

from ..effort import Effort

SIZES = ("--size", "--vram", "--ram", "--margin", "--split-size", "--max-memory")


class _Parser(ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """The shell parts `--size 8 GB` from its unit, and this joins them again."""
        words: list[str] = []
        for word in sys.argv[1:] if args is None else args:
            flag, _, value = "=".join(words[-2:]).rpartition("=")
            sized = flag.rpartition("=")[2] in SIZES and value[-1:].isdigit()
            if sized and re.fullmatch(r"(?i)([kmgt]i?b|bytes)(\+.+)?", word):
                words[-1] += word
            else:
                words.append(word)
        return super().parse_known_args(words, namespace)


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # here, so that --help and the verbs do not wait for it

        print(f"lamq {version('lookatmyquant')}")
        parser.exit()


def _tokens(text: str) -> int:
    """As models' contexts are named, 32k is 32,768."""
    if not (found := re.fullmatch(r"(?i)([0-9]{1,9}|[0-9]{1,3}(?:,[0-9]{3}){1,2}) ?(k?)", text.strip())):
        raise ArgumentTypeError(f"give a whole number of tokens, such as 32768 or 32k, not {text!r}")
    return int(found[1].replace(",", "")) * (1024 if found[2] else 1)


def make_parser() -> ArgumentParser:
    parser = _Parser(
        prog="lamq",
        description="Compile a language model into the best quantized file that fits a budget.",
        epilog="For example: lamq compile HuggingFaceTB/SmolLM2-135M-Instruct --like Q4_K_M -o smol.gguf",
    )
    parser.add_argument("--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version and exit")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, summary: str, output: str | None = None) -> ArgumentParser:
        command = verbs.add_parser(name, help=summary, description=summary, argument_default=SUPPRESS)
        if output:
            command.add_argument(
                "-o",
                "--output",
                required=True,
                metavar=output,
                help=f"the {'folder' if output == 'FOLDER' else 'file'} to write",
            )
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return command

    command = verb("compile", "measure, plan, build and check in one go", "FILE.gguf|FILE.lamq")
    _model(command)
    _measuring(command)
    _profile(command)
    _base(command)
    _split(command)
    _budget(command)
    _calibration(command)
    _rewrite(command)
    _resources(command)

    command = verb("measure", "find what each type costs each piece: the slow part, once per model")
    command.add_argument("-o", "--output", metavar="PROFILE", help="the profile to write")
    command.add_argument("--imatrix", metavar="FILE.gguf", help="write an importance matrix for llama-quantize")
    command.add_argument("--menu", metavar="gguf|native", help="the types to measure (default: gguf)")
    _model(command)
    _measuring(command)
    _base(command)
    _calibration(command)
    _rewrite(command)
    _resources(command)

    command = verb("plan", "choose each piece's type for a budget, as editable JSON")
    command.add_argument("-o", "--output", metavar="PLAN", help="the plan to write")
    command.add_argument("--overrides", metavar="FILE", help="write its types as overrides for llama-quantize")
    _prior(command)
    command.add_argument("profile", metavar="PROFILE", help="a file from `lamq measure`")
    _split(command, "leave room for `lamq build` to split the file at this size")
    _budget(command)

    command = verb("build", "write and check the file that a plan describes", "FILE.gguf|FILE.lamq")
    command.add_argument("plan", metavar="PLAN", help="a file from `lamq plan`")
    command.add_argument("--model", help="where the model is now, if it has moved since it was measured")
    _base(command, "where the base is now, if it has moved since it was measured")
    _split(command)
    _resources(command)

    command = verb("ladder", "write a publisher's whole set of files, with a model card", "FOLDER")
    _model(command)
    command.add_argument("--rungs", nargs="+", action="extend", metavar="RUNG", help="default: all that suit the model")
    _base(command)
    _split(command)
    _calibration(command)
    _prior(command)
    _profile(command)
    _scoring(command)
    _resources(command)

    command = verb("bench", "time each type in this machine's llama.cpp, for --target", "TARGET.toml")
    command.add_argument("--llama-bench", metavar="PROGRAM", help="where it is, if it is not on PATH")
    command.add_argument("--types", nargs="+", action="extend", metavar="TYPE", help="default: the whole menu")
    command.add_argument("--threads", type=int, metavar="N", help="default: llama.cpp's")

    command = verb("prior", "fit a prior to profiles, for --prior-file", "PRIOR.json")
    command.add_argument("profiles", nargs="+", metavar="PROFILE", help="files from `lamq measure`")

    command = verb("report", "show why a plan is as it is, on one page", "PAGE.html")
    command.add_argument("plan", metavar="PLAN", help="a file from `lamq plan`")

    command = verb("convert", "write the unquantized 16-bit file", "FILE.gguf")
    _model(command)
    _base(command)
    _split(command)

    command = verb("run", "run one program of the grammar on every layer matrix", "FILE.lamq")
    _model(command)
    command.add_argument("--program", required=True, help='such as "gptq(bits=4, group=64)"')
    command.add_argument("--show", action="store_true", help="print the network after each step, with its bits")
    _calibration(command)
    _memory(command)

    command = verb("eval", "score files against the original: KL, perplexity and top-1 agreement")
    _model(command)
    command.add_argument("files", nargs="+", metavar="FILE", help="anyone's: GGUF, native, MLX, or REPO:QUANT")
    _base(command)
    _scoring(command)
    command.add_argument("--context", type=_tokens, metavar="N", help="tokens in a window, up to 32k (default: 512)")
    command.add_argument("--cache", metavar="TYPE[,TYPE]", help="of all keys and values (default: the file's own)")
    command.add_argument("--tasks", nargs="+", action="extend", metavar="TASK", help="names, or JSON Lines files")
    command.add_argument("--limit", type=int, metavar="N", help="questions of each task (default: all)")
    _seed(command)
    _resources(command)

    command = verb("inspect", "show what is stored where in a file")
    command.add_argument("file", metavar="FILE")
    command.add_argument("--plan", metavar="PLAN", help="check the file's types against this plan")

    command = verb("generate", "continue a text with a native file")
    command.add_argument("--prompt", required=True, metavar="TEXT", help="plain text; no chat template is applied")
    _writing(command, 256)

    command = verb("chat", "talk to a native file: each line of standard input is a message")
    command.add_argument("--system", metavar="TEXT", help="the system message")
    _writing(command, 1024)
    return parser


def _writing(command: ArgumentParser, most: int) -> None:
    command.add_argument("file", metavar="FILE.lamq")
    command.add_argument("--max-tokens", type=int, metavar="N", help=f"the longest reply (default: {most})")
    command.add_argument("--temperature", type=float, metavar="T", help="default: 0, which takes the likeliest token")
    command.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that make up P")
    _seed(command)
    command.add_argument("--device", metavar="auto|cpu|cuda", help="where the model runs (default: a GPU if any)")


def _model(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a Hugging Face id or a local folder")


def _base(
    command: ArgumentParser, summary: str = "a 16-bit file from llama.cpp's converter, for any other family"
) -> None:
    command.add_argument("--base", metavar="FILE.gguf", help=summary)


def _split(command: ArgumentParser, summary: str = "write parts of at most this size, such as 48GB") -> None:
    command.add_argument("--split-size", metavar="SIZE", help=summary)


def _budget(command: ArgumentParser) -> None:
    budget = command.add_argument_group("budget (give one)")
    budget.add_argument("--size", help="the most that the whole file may take, such as 250MB or 7.5GiB")
    budget.add_argument("--bpw", type=float, metavar="BITS", help="bits per weight, scales included")
    budget.add_argument("--like", metavar="RECIPE", help="the size of llama.cpp's file of this name, such as Q4_K_M")
    budget.add_argument("--max-kl", type=float, metavar="KL", help="the smallest file that measures at most this KL")
    budget.add_argument("--tier", metavar="RUNG", help="a file that is what its name says, such as Q4_K_M")
    budget.add_argument("--as-fast-as", metavar="RECIPE", help="the closest file that decodes as fast as this one")
    budget.add_argument("--vram", metavar="SIZE", help="the GPU memory that llama.cpp may use; several as 24GiB+12GiB")
    budget.add_argument("--ram", metavar="SIZE", help="the host memory that it may use, with or without --vram")
    budget.add_argument("--fit", action="store_true", help="read those two from this machine")
    command.add_argument("--context", type=_tokens, metavar="N", help="for --vram, --ram and --fit (default: 8k)")
    command.add_argument("--margin", metavar="SIZE", help="GPU memory left for the driver (default: 1GiB)")
    command.add_argument("--target", metavar="disk|laptop|server|compute|FILE.toml", help="the device's prices")
    command.add_argument("--pin", action="append", metavar="GLOB=TYPE", help="fix some tensors' type; may be repeated")


def _calibration(command: ArgumentParser) -> None:
    _files(command, "--calibration", "text or JSON Lines files, or `none` (default: text that the model writes)")
    command.add_argument("--effort", metavar="|".join(Effort), help="how much time to spend on quality")
    _seed(command)


def _measuring(command: ArgumentParser) -> None:
    command.add_argument("--method", metavar="curvature|probe|direct", help="how to measure (default: curvature)")
    command.add_argument("--program", action="append", help="add your own to the native menu; may be repeated")
    _prior(command)


def _prior(command: ArgumentParser) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument("--prior", action="store_true", help="plan from shapes alone, with no measuring")
    either.add_argument("--prior-file", dest="prior", metavar="FILE", help="the same, with a prior from `lamq prior`")


def _profile(command: ArgumentParser) -> None:
    command.add_argument("--profile", metavar="FILE", help="plan from the profile of a model with the same shapes")


def _scoring(command: ArgumentParser) -> None:
    _files(command, "--text", "UTF-8 text to score on (default: text that the model writes)")
    command.add_argument("--windows", type=int, metavar="N", help="windows of each text (default: 16)")


def _rewrite(command: ArgumentParser) -> None:
    summary = "rescale, reorder, rotate and pad the model: lower KL, but the original's adapters no longer fit"
    command.add_argument("--rewrite", action="store_true", help=summary)


def _resources(command: ArgumentParser) -> None:
    group = command.add_argument_group("resources")
    group.add_argument("--device", metavar="auto|cpu|cuda|mps", help="where the model runs (default: a GPU if any)")
    _memory(group)
    group.add_argument("--ray", metavar="ADDRESS", help="spread the work over a Ray cluster; `local` starts one")


def _memory(command: Any) -> None:
    command.add_argument("--max-memory", metavar="SIZE", help="the most memory to use, such as 8GB (default: all free)")


def _files(command: ArgumentParser, flag: str, summary: str) -> None:
    command.add_argument(flag, nargs="+", action="extend", metavar="FILE", help=summary)


def _seed(command: ArgumentParser) -> None:
    command.add_argument("--seed", type=int, metavar="N", help="the same seed gives the same result (default: 0)")
