"""Time every verb, through the command line and the API, cold and warm, and at ten times the work. Linux only.

python benchmarks/verbs.py MODEL...    each verb on each model; `random:N` is a random Llama of N layers, 256 wide
python benchmarks/verbs.py text        the verbs that read text, on `random:2`, at 1 and 10 times the tokens
python benchmarks/verbs.py pieces      planning, on made-up profiles of 1 and 10 times a large model's pieces
python benchmarks/verbs.py kernels     the first runs after installing, and the same once their kernels are compiled

Each cell is seconds, processor seconds and the peak of memory that is not file cache. A cold run starts from an empty
LAMQ_CACHE, and a warm one repeats it. Every run is a new process, and the API's has done its imports already.
Some rows read what earlier ones wrote, so name those in --only too, or keep the files in a --folder.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from memory import SHAPES, TEXT, command, save_config, save_family, watched

import lookatmyquant
from lookatmyquant.effort import SETTINGS, Effort
from lookatmyquant.machine.resources import Machine
from lookatmyquant.measuring.prior import EVEN, _calibration
from lookatmyquant.measuring.profile import profile_from
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import without_weights
from lookatmyquant.planning import fitting_types
from lookatmyquant.planning.priors.prior import SHIPPED, load_prior
from lookatmyquant.planning.recipes.tiers import TIERS
from lookatmyquant.text.calibration import Windows

WAYS = "cli-cold", "cli-warm", "api-cold", "api-warm"
IMPORTED = [f"lookatmyquant.api.{name}" for name in ("publishing.job", "talking", "scoring", "reports", "programs")]
MOE = {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": 8}
MOE |= {"vocab_size": 151_936, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
LARGE = {"70B": ("llama", SHAPES["70B"]), "235B": ("qwen3_moe", MOE | {"num_hidden_layers": 94})}


class Call(NamedTuple):
    verb: str
    arguments: tuple
    options: dict

    def words(self):
        def flat(value):
            return value if isinstance(value, list) else [] if value is True else [value]

        options = {name: value for name, value in self.options.items() if name != "messages"}
        flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", *flat(value))]
        return [self.verb, *(word for argument in self.arguments for word in flat(argument)), *flags]


def call(verb, *arguments, **options):
    return Call(verb, arguments, options)


def by_command(job):
    with tempfile.TemporaryFile("w+") as typed:
        print(job.options.get("messages", ""), file=typed, flush=True)
        typed.seek(0)
        return command(job.words(), stdin=typed, stdout=subprocess.DEVNULL)


def by_api(jobs, more_text=1):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*IMPORTED, "transformers.models.llama.modeling_llama"])
    ready = context.Barrier(2)
    (process := context.Process(target=_called, args=(jobs, more_text, os.environ["LAMQ_CACHE"], ready))).start()
    ready.wait()
    figures = watched(psutil.Process(process.pid), process.is_alive)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{jobs} failed")
    return figures


def _called(jobs, more_text, cache, ready):
    os.environ["LAMQ_CACHE"] = cache
    for effort, usual in SETTINGS.items():
        counts = ("fit_windows", "check_windows", "extra_windows", "tuning_windows")
        SETTINGS[effort] = replace(usual, **{name: more_text * getattr(usual, name) for name in counts})
    ready.wait()
    for job in jobs:
        getattr(lookatmyquant, job.verb)(*job.arguments, **job.options)


def row(labels, figures):
    cells = (f"{wall:.1f} s, {used:.1f} s, {peak / 1e9:.2f} GB" for wall, used, peak in figures)
    print("|", " | ".join([*labels, *cells]), "|", flush=True)


def heading(*names):
    print("|", " | ".join(names), "|\n" + "|---" * len(names) + "|", flush=True)


def chosen(jobs, given):
    return {name: job for name, job in jobs.items() if not given.only or name in given.only}


def empty_cache(folder):
    os.environ["LAMQ_CACHE"] = tempfile.mkdtemp(prefix="cache-", dir=folder)


def model_of(name, folder):
    if not name.startswith("random:"):
        return name
    return save_family(folder / "model", "llama", num_hidden_layers=int(name.removeprefix("random:")))


def verbs(model, folder, given):
    text = {"effort": given.effort} | ({"calibration": given.calibration} if given.calibration else {})
    scored, reply = {"text": [given.text], "windows": given.windows}, {"max_tokens": given.tokens}
    profile, plan, gguf, native = (folder / name for name in ("a.profile", "a.plan", "a.gguf", "a.lamq"))
    plain = {"calibration": "none", "effort": given.effort}
    return {
        "convert": call("convert", model, output=gguf),
        "inspect": call("inspect", gguf),
        "measure-none": call("measure", model, output=profile, **plain),
        "compile-none": call("compile", model, output=gguf, bpw=5.5, **plain),
        "measure": call("measure", model, output=profile, **text),
        "imatrix": call("measure", model, imatrix=folder / "imatrix.gguf", **text),
        "plan": call("plan", profile, output=plan, bpw=5.5),
        "plan-prior": call("plan", profile, output=plan, bpw=5.5, prior=True),
        "report": call("report", plan, output=folder / "a.html"),
        "prior": call("prior", [profile], output=folder / "prior.json"),
        "build": call("build", plan, output=gguf),
        "compile": call("compile", model, output=gguf, like="Q4_K_M", **text),
        "eval": call("eval", model, [gguf], **scored),
        "ladder": call("ladder", model, output=folder / "ladder", rungs=["IQ4_NL", "Q8_0"], **text, **scored),
        "compile-native": call("compile", model, output=native, bpw=4, **text),
        "run": call("run", model, output=native, program="rtn(4, 64)", **plain),
        "generate": call("generate", native, prompt="The keeper of the lighthouse", **reply),
        "chat": call("chat", native, messages="Hello.", **reply),
        "bench": call("bench", output=folder / "target.toml", types=["Q4_K"]),
    }


def each_verb(name, folder, given):
    heading("Model", "Verb", *given.ways)
    for label, job in chosen(verbs(model_of(name, folder), folder, given), given).items():
        figures = []
        for way in given.ways:
            if way.endswith("cold") or not figures:
                empty_cache(folder)
            figures.append(by_command(job) if way.startswith("cli") else by_api([job]))
        row([name, label], figures)


def more_text(folder, given):
    """An effort fixes how many tokens are taken from a file of any length, so the effort is changed too."""
    model, jobs = model_of("random:2", folder), {}
    for times in (1, 10):
        (text := folder / f"{times}.txt").write_text(TEXT.read_text("utf-8") * times, "utf-8")
        more = {"calibration": text, "text": text, "windows": given.windows * times}
        jobs[times] = verbs(model, folder, argparse.Namespace(**vars(given) | more))
    heading("Verb", "The usual text", "Ten times")
    for label in chosen(dict.fromkeys(["measure", "imatrix", "compile", "eval"]), given):
        row([label], (empty_cache(folder) or by_api([jobs[times][label]], times) for times in jobs))


@torch.no_grad()
def made_up_profile(folder, name, native, times):
    """The shipped prior's damages for those shapes, each off by a factor as measured ones are."""
    family, shape = LARGE[name]
    save_family(folder, family)
    save_config(folder, family, **shape | {"num_hidden_layers": shape["num_hidden_layers"] * times})
    source = without_weights(folder, name)
    source.fingerprint, source.dtype = "0" * 64, lambda _: torch.bfloat16
    subject, random = Subject.of(source, Machine(), native), np.random.default_rng(0)
    layout, windows = subject.pieces.layout, torch.ones(2, 32, dtype=torch.long)
    guessed = load_prior(SHIPPED).damages(layout, {piece.name: fitting_types(piece) for piece in layout.pieces}, True)
    damages = {
        piece: {kind: damage * factor * random.lognormal(0, 0.03) for kind, damage in menu.items()}
        for (piece, menu), factor in zip(guessed.items(), random.lognormal(0, 0.5, len(guessed)), strict=True)
    }
    calibration = _calibration(subject, Windows("made up", windows, windows), lambda *_: (1, EVEN.emphasis), 0, {})
    return profile_from(subject, damages, calibration, Effort.fast, 0)


def more_pieces(folder, given):
    heading("Shapes", "Verb", "The usual pieces", "Ten times")
    for name, native in ("70B", False), ("235B", True):
        jobs = []
        for times in (1, 10):
            profile, plan = (folder / f"{name}-{times}.{suffix}" for suffix in ("profile", "plan"))
            if not profile.exists():
                made_up_profile(folder / name, name, native, times).save(profile)
            gguf_only = {
                "plan-tier": [call("plan", profile, tier="Q4_K_M")],
                "plan-vram": [call("plan", profile, vram=f"{24 * times}GiB", ram=f"{64 * times}GiB")],
                "plan-ladder": [call("plan", profile, tier=tier) for tier in TIERS],
            }
            either = {
                "plan": [call("plan", profile, plan, bpw=4.5)],
                "plan-kl": [call("plan", profile, max_kl=0.05)],
                "report": [call("report", plan, folder / "a.html")],
                "prior": [call("prior", [profile], folder / "prior.json")],
            }
            jobs.append(chosen(either if native else either | gguf_only, given))
        for label in jobs[0]:
            row([f"{name}, {'native' if native else 'GGUF'}", label], (by_api(each[label]) for each in jobs))


def first_runs(folder, given):
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernels-", dir=folder)
    (text := folder / "short.txt").write_text(TEXT.read_text("utf-8")[:1000], "utf-8")
    model, native = model_of("random:1", folder), folder / "a.lamq"
    jobs = {
        "compile": call("compile", model, output=folder / "a.gguf", bpw=2.6, calibration=text),
        "compile-native": call("compile", model, output=native, bpw=3, calibration=text),
        "generate": call("generate", native, prompt="The keeper of the lighthouse", max_tokens=given.tokens),
    }
    heading("Verb", "First run", "With its kernels compiled")
    for label, job in chosen(jobs, given).items():
        row([label], (empty_cache(folder) or by_command(job) for _ in range(2)))
    del os.environ["NUMBA_CACHE_DIR"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="MODEL")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="as the tables name them")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--folder", type=Path, help="where the files stay")
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--calibration", type=Path, help="default: text that the model writes")
    parser.add_argument("--text", type=Path, default=TEXT, help="to score on")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    given = parser.parse_args()
    modes = {"text": more_text, "pieces": more_pieces, "kernels": first_runs}
    for name in given.names:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (given.folder or Path(scratch)) / Path(name).name).mkdir(parents=True, exist_ok=True)
            empty_cache(folder)
            modes[name](folder, given) if name in modes else each_verb(name, folder, given)


if __name__ == "__main__":
    main()
