"""Measure the paper's claims on one model, and print a Markdown table of them.

python benchmarks/claims.py MODEL --calibration TEXT... --text TEXT [--layers N] [--spots LAYER...] [--long TOKENS]

The whole model is measured by curvature on the native menu. Each matrix of a few layers is then run alone, with the
3-bit trellis and with the probe; those of the spot layers also take the other codes. Last, those layers' matrices
together, and the caches, are scored on other text in short windows and in long ones. Nothing has the cross term.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from lookatmyquant.api.profiles import opened
from lookatmyquant.effort import SETTINGS, Effort, Settings
from lookatmyquant.machine.journal import scratch
from lookatmyquant.measuring.alone import Alone
from lookatmyquant.measuring.branches import Branches, Change
from lookatmyquant.measuring.curvature import Measurer
from lookatmyquant.measuring.probe import PROBE, code_ratios, matrix_layers, spread
from lookatmyquant.measuring.profile import profile_from
from lookatmyquant.measuring.repair import left_by_repair
from lookatmyquant.measuring.subject import Subject
from lookatmyquant.model.source import open_source
from lookatmyquant.planning import Profile, load_profile
from lookatmyquant.planning.solver import least_damage
from lookatmyquant.progress import shown, track
from lookatmyquant.text.calibration import read_windows
from lookatmyquant.text.scoring import WINDOW, scoring_windows

PAPER = {"TR2": 3.99, "TR4": 0.265, "LM5": 0.125, "LM6": 0.032, "LM8": 0.002}  # KL over that of TR3


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def widths(profile: Profile, names: Sequence[str], uniform: str) -> dict[str, str]:
    """The codes of least predicted damage, in no more bytes than the uniform one."""
    menus = [profile.options[name] for name in names]
    budget = sum(option.bytes for menu in menus for option in menu if option.program == uniform)
    prices, damages = ([[getattr(option, field) for option in menu] for menu in menus] for field in ("bytes", "damage"))
    choice = least_damage(prices, damages, budget)
    return {name: menu[i].program for name, menu, i in zip(names, menus, choice, strict=True)}


def from_the_profile(profile: Profile, names: Sequence[str]) -> None:
    damages = profile.damages
    for kind, ratio in PAPER.items():
        row(f"{kind} over TR3, predicted", ratio, median(damages[n][kind] / damages[n]["TR3"] for n in names))
    for kind, ratio in (("TR3", 0.97), ("TR4", 0.95)):
        chosen = sum(damages[name][code] for name, code in widths(profile, names, kind).items())
        row(f"Widths by matrix over {kind}, predicted", ratio, chosen / sum(damages[name][kind] for name in names))
    for side, kl in (("keys", 0.0255), ("values", 0.0037)):
        row(f"All {side} as KV4, predicted", kl, sum(m["KV4"] for name, m in profile.caches.items() if side in name))


def agreement(what: str, paper: Sequence[object], real: Sequence[float], estimated: Sequence[float]) -> None:
    low, middle, high = np.quantile(np.divide(real, estimated), [0.1, 0.5, 0.9])
    row(f"TR3 over {what}, median", paper[0], middle)
    row("The same, middle 80%", paper[1], f"{low:.2f} to {high:.2f}")
    row("The same, correlation of logs", paper[2], np.corrcoef(np.log(real), np.log(estimated))[0, 1])


def one_by_one(subject: Subject, profile: Profile, settings: Settings, given: argparse.Namespace) -> dict[str, Change]:
    """Gives the chosen layers' matrices all together: uniform, and with the profile's widths."""
    layers, pieces = matrix_layers(subject.pieces), {piece.name: piece for piece in subject.pieces.all}
    chosen = {*spread(subject.stack.head, given.layers), *given.spots}
    names = [name for name, layer in layers.items() if layer in chosen]
    planned, found, uniform, compiled = widths(profile, names, "TR3"), {}, [], []
    with scratch() as states, scratch() as fitted:
        alone = Alone(subject, profile.calibration, settings, profile.seed, fitted)
        branches = Branches(subject, torch.from_numpy(profile.calibration.check), states)
        for layer in track(sorted(chosen), "Running each matrix"):
            kinds, runs = ["TR3", PROBE, *(PAPER if layer in given.spots else ())], {}
            for name in (name for name in names if layers[name] == layer):
                blocks = {kind: list(alone.blocks(pieces[name], kind)) for kind in {*kinds, planned[name]}}
                runs |= {(name, kind): Change(blocks[kind]) for kind in kinds}
                uniform += blocks["TR3"]
                compiled += blocks[planned[name]]
            for (name, kind), kl in zip(runs, branches.kls(runs.values()), strict=True):
                found.setdefault(name, {})[kind] = kl
        [together] = branches.kls([Change(uniform)])
    if given.kls:
        given.kls.write_text(json.dumps(found, indent=1), encoding="utf-8")
    real, damages = [found[name]["TR3"] for name in names], profile.damages
    agreement("the probe", (1.33, "1.22 to 1.59", 0.99), real, [found[name][PROBE] for name in names])
    agreement("curvature", ("", "", ""), real, [damages[n]["TR3"] / left_by_repair("TR3", settings) for n in names])
    for kind, ratio in code_ratios(found).items():
        if kind in PAPER:
            row(f"{kind} over TR3", PAPER[kind], ratio)
    row(f"{len(names)} matrices as TR3 together, over their sum", "0.82 to 1.18", together / sum(real))
    return {"Those matrices as TR3": Change(uniform), "Those matrices with their own widths": Change(compiled)}


def on_other_text(subject: Subject, changes: dict[str, Change], given: argparse.Namespace) -> None:
    """Both lengths cover the same text."""
    for side in ("keys", "values"):
        caches = {cache.name: "KV4" for cache in subject.pieces.layout.caches if cache.side == side}
        changes[f"All {side} as KV4"] = Change(caches=caches)
    long = {name: changes[name] for name in ("Those matrices as TR3", "All keys as KV4")}
    for length, some in ((given.short, changes), (given.long, long)):
        windows = scoring_windows(given.text, subject.source.tokenizer, given.windows * given.long // length, length)
        with scratch() as journal:
            for name, kl in zip(some, Branches(subject, windows, journal).kls(some.values()), strict=True):
                row(f"{name}, KL on {len(windows)} × {windows.shape[1]:,} tokens", "", kl)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, nargs="+", required=True)
    parser.add_argument("--text", type=Path, required=True, help="to score on")
    parser.add_argument("--effort", type=Effort, default=Effort.fast)
    parser.add_argument("--fit-windows", type=int, help="in place of the effort's")
    parser.add_argument("--check-windows", type=int, help="in place of the effort's")
    parser.add_argument("--profile", type=Path, help="a native profile to use, which is written if it is not there")
    parser.add_argument("--layers", type=int, default=6, help="how many to run; with 0, only predictions are printed")
    parser.add_argument("--spots", type=int, nargs="*", default=[], metavar="LAYER")
    parser.add_argument("--kls", type=Path, help="write each matrix's KL to this JSON file")
    parser.add_argument("--short", type=int, default=WINDOW, metavar="TOKENS")
    parser.add_argument("--long", type=int, default=4096, metavar="TOKENS")
    parser.add_argument("--windows", type=int, default=1, help="how many long ones to score")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args(arguments)
    sizes = {field: count for field in ("fit_windows", "check_windows") if (count := getattr(given, field))}

    with shown(), opened(open_source(given.model), (given.device, None, None), (True, ())) as subject:
        if given.profile and given.profile.exists():
            profile = load_profile(given.profile)
        else:
            settings = replace(SETTINGS[given.effort], **sizes)
            text = read_windows(given.calibration, subject.source.tokenizer, settings, 0)
            with scratch() as journal:
                profile = profile_from(subject, *Measurer(subject, text, settings, 0, journal).run(), given.effort, 0)
            if given.profile:
                profile.save(given.profile)
        print("| Claim | Paper | Here |\n|---|---|---|")
        from_the_profile(profile, list(matrix_layers(subject.pieces)))
        if given.layers:
            subject = subject.ranked(profile.calibration)
            changes = one_by_one(subject, profile, SETTINGS[profile.effort], given)
            if given.windows:
                on_other_text(subject, changes, given)


if __name__ == "__main__":
    main()
