"""passopt portfolio: train policies that together leave no family of programs behind."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, get_args

import msgspec

from cli.options import add_options, counted, measured, trained_policy
from cli.output import print_json, print_table, printable
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import InputError
from ppo.portfolio.record import MIXED_FOLDER, GameConfig, RunRecord

if TYPE_CHECKING:
    from ppo.portfolio.double_oracle import PortfolioReport

_SETTINGS = msgspec.structs.fields(GameConfig)


def family_share(text: str) -> tuple[str, float]:
    name, _, share = text.rpartition("=")
    return name, measured(0, 1e9)(share)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A stopped run goes on where it was, with the settings that it had."
    add = parser.add_argument
    add("corpus", type=Path, nargs="?", metavar="CORPUS", help="a folder that `passopt corpus` built")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the portfolio and its run")
    add("--policy", type=trained_policy, metavar="DIR", help="the first member (default: shipped)")
    for setting in _SETTINGS:
        kind, about = get_args(setting.type)
        number = (counted if kind is int else measured)(about.ge, about.le)
        text = f"{about.description} (default: {setting.default})"
        add(f"--{setting.name.replace('_', '-')}", type=number, metavar="N", help=text)
    add("--mix", type=family_share, nargs="+", metavar="FAMILY=N", help=f"only weigh DIR/{MIXED_FOLDER} anew")
    add_options(parser, "--engine", "--cc", "--jobs", "--json")


def _mix(arguments: argparse.Namespace) -> None:
    from passopt.portfolio.portfolio import PortfolioMember, load_portfolio

    mixed, shares = load_portfolio(folder := arguments.output / MIXED_FOLDER), dict(arguments.mix)
    names = [member.name for member in mixed.members]
    if unknown := shares.keys() - names:
        raise InputError(f"{min(unknown)!r:.80} is not a family: choose from {', '.join(names)}")
    mixed = replace(mixed, members=tuple(PortfolioMember(name, shares.get(name, 0)) for name in names))
    mixed.save(folder)
    if arguments.json:
        print_json({"weights": dict(zip(names, mixed.shares, strict=True))})
    else:
        rows = [(name, f"{share:.1%}") for name, share in zip(names, mixed.shares, strict=True)]
        print_table(("family", "share"), rows, ("left", "right"))


def _train(arguments: argparse.Namespace) -> "PortfolioReport":
    from env_service.environment.mixture_client import MixtureClient
    from passopt.cache import cache_key
    from passopt.corpus.store import Corpus
    from passopt.engines.pool import EnginePool
    from passopt.mining.evaluator import tries_cache
    from passopt.policy.network import SPEC_FILE, find_policy, load_policy
    from passopt.policy.proposers import PolicyProposer
    from passopt.portfolio.game import Payoffs, draw_families
    from passopt.storage import read_bytes, write_json
    from ppo.checkpoint import Logdir

    folder, corpus, first = arguments.output, Corpus.open(arguments.corpus), load_policy(arguments.policy)
    if first.objective != "size" or first.lstm or first.repeater:
        raise InputError("a portfolio starts from a policy for size, with no LSTM and no repetition head")
    toolchain = find_toolchain(arguments.cc, arguments.engine)
    spec = read_bytes(find_policy(arguments.policy) / SPEC_FILE)
    inputs = cache_key(corpus.manifest, spec, toolchain.engine, toolchain.compiler.version).hex()
    settings = {each.name: value for each in _SETTINGS if (value := getattr(arguments, each.name)) is not None}
    with Logdir(folder).locked():
        record = RunRecord(folder, settings, inputs)
        config = record.config
        with EnginePool(toolchain.library, arguments.jobs, cache=tries_cache()) as pool:
            families = draw_families(corpus, toolchain.compiler, pool, config.functions, config.seed)
            with record.phase("best known gains"):
                game, check = (
                    Payoffs(probes, PolicyProposer(first), config.tries, config.seed)
                    for probes in ([each.game for each in families], [each.check for each in families])
                )

            # TensorFlow is slow to load, and bad input has been refused by now.
            from ppo.portfolio.double_oracle import Oracle, train_portfolio

            client_for = partial(MixtureClient, families, actions=first.actions, pool=pool)
            report = train_portfolio(first, families, Oracle(client_for, game, record, pool.jobs), check, record)
        write_json(folder / "report.json", msgspec.to_builtins(report))
        return report


def _print(report: "PortfolioReport", folder: Path) -> None:
    def table(title: str, headers: list[str], rows: dict[str, list[float]]) -> None:
        print(title)
        cells = [(name, *(f"{number:.1%}" for number in row)) for name, row in rows.items()]
        print_table(("", *headers), cells, ("left", *["right"] * len(headers)))
        print()

    families = list(map(printable, report.families))
    weighed = {name: [*row, report.weights.get(name, 0)] for name, row in report.table.items()}
    table("Payoffs: the share of each family's best known gain", [*families, "weight"], weighed)
    rounds = {
        f"round-{at}": [*each.families, each.value, each.exploitability] for at, each in enumerate(report.rounds, 1)
    }
    table("The mixture of families that each round answered", [*families, "value", "exploitability"], rounds)
    checked = {name: [*row, min(row), mean(row)] for name, row in report.check.items()}
    table("Payoffs on other development functions, which decided nothing", [*families, "worst", "mean"], checked)
    print(f"the classifier tells the family of {report.classifier_accuracy:.0%} of them")
    print("seconds:", ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in report.seconds.items()))
    print(f"--policy takes the portfolio in {printable(folder)}, or Q-mixing in {printable(folder / MIXED_FOLDER)}")


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.corpus) == bool(arguments.mix):
        arguments.usage_error("give a CORPUS to train on, or --mix")
    if arguments.mix:
        _mix(arguments)
    elif arguments.json:
        print_json(msgspec.to_builtins(_train(arguments)))
    else:
        _print(_train(arguments), arguments.output)
    return 0
