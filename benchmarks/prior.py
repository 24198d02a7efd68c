"""How much of the gap in log KL, between llama.cpp's layout and the measured plan, a prior recovers on a new model.

python benchmarks/prior.py PROFILE... [--like RECIPE...] [--build FOLDER --calibration FILE --text FILE...]

Each profile's model is planned by a prior that is fitted to the other models' profiles, and the three layouts are
judged by that profile's own damages. With --build, those of the first profile are instead built by our encoder, on the
same calibration with --effort fast, and scored on the texts.
"""

import argparse
import math
from pathlib import Path

import lookatmyquant
from lookatmyquant.planning import Profile, load_profile, stock_types
from lookatmyquant.planning.priors.fit import fit_prior
from lookatmyquant.planning.priors.prior import Prior

LAYOUTS = ("stock", "prior", "measured")


def without(profile: Profile, profiles: list[Profile]) -> Prior:
    return fit_prior([other for other in profiles if other.model.name != profile.model.name])


def layouts(profile: Profile, prior: Prior, recipe: str) -> list[dict[str, str]]:
    stock = stock_types(profile.layout, recipe)
    size = profile.layout.file_bytes(stock)
    planned = [lookatmyquant.plan(each, size=size).pieces for each in (prior.applied(profile, "a prior"), profile)]
    return [{name: stock[name] for name in profile.options}, *planned]


def report(label: str, stock: float, prior: float, measured: float) -> None:
    share = math.log(stock / prior) / math.log(stock / measured)
    print(f"| {label} | {stock:.4f} | {prior:.4f} | {measured:.4f} | {share:.0%} |", flush=True)


def built(profile: Profile, prior: Prior, recipe: str, given: argparse.Namespace) -> None:
    model, paths = profile.model.name, [given.build / f"{recipe}-{name}.gguf" for name in LAYOUTS]
    given.build.mkdir(exist_ok=True)
    prior.save(path := given.build / "prior.json")
    guessed = lookatmyquant.measure(model, prior=path, calibration=given.calibration, effort="fast")
    plan = lookatmyquant.plan(guessed, like=recipe)
    for pieces, path in zip(layouts(profile, prior, recipe), paths, strict=True):
        lookatmyquant.build(plan.model_copy(update={"pieces": pieces, "max_bytes": None}), path)
    files = lookatmyquant.eval(model, paths, text=given.text, windows=given.windows).files
    for text in files[0].texts:
        report(f"{recipe}, {Path(text).name}", *(file.texts[text].kl for file in files))
    report(f"{recipe}, all", *(file.kl for file in files))
    print(f"Bytes: {[file.bytes for file in files]}. Tokens fitted: {guessed.calibration.fit.size}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profiles", nargs="+", type=load_profile)
    parser.add_argument("--like", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--build", type=Path)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--text", nargs="+", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    given = parser.parse_args()
    print("| Case | Stock | Prior | Measured | Recovered |\n|---|---|---|---|---|")
    for profile in given.profiles[:1] if given.build else [p for p in given.profiles if not p.layout.native]:
        prior, damages = without(profile, given.profiles), profile.damages
        for recipe in given.like:
            if given.build:
                built(profile, prior, recipe, given)
            else:
                kls = (sum(damages[n][kind] for n, kind in x.items()) for x in layouts(profile, prior, recipe))
                report(f"{profile.model.name}, {recipe}", *kls)


if __name__ == "__main__":
    main()
