#!/usr/bin/env python3
"""What each gateway costs: CPU for a request and an event, memory for a stream, and added latency."""

import argparse
import statistics
import sys
from pathlib import Path

from rig import gateways, results, tools
from rig.costs import Case, Trial, added_latency, per_event, per_request, per_stream, stall
from rig.stage import RigError, Stage, run_main

LONG = 48 * 1024
AGENT = 400 * 1024
STALLS = {"Longest gap in ms, beside 30 MiB prompts": "through", "The same, bypassing the gateway": "direct"}


def cpu(what: str) -> dict[str, str]:
    return {f"µs of CPU per {what}": "cpu_us"}


def latency(size: str) -> dict[str, str]:
    return {f"µs added at {key}, {size} prompt": key for key in ("p50", "p99")}


def locks(what: str) -> dict[str, str]:
    return {
        f"Holds of the pool's lock per {what}": "holds",
        f"µs under that lock per {what}": "held_us",
        f"Holds of over 100 µs in a million, {what}": "long",
    }


def throughput(threads: str) -> dict[str, str]:
    return {f"Requests/s, {threads}": "rate"} | cpu(f"request, {threads}")


CASES = {
    "request": Case(cpu("request, 1 KB prompt"), per_request),
    "request-48k": Case(cpu("request, 48 KB prompt"), per_request, prompt_bytes=LONG),
    "request-400k": Case(cpu("request, 400 KB agent turn"), per_request, prompt_bytes=AGENT, prompts="agent"),
    "event": Case(cpu("relayed event, 200 streams"), per_event, clients=200),
    "stream": Case({"KB per open stream, 1 KB prompt": "kb"}, per_stream, clients=1000),
    "stream-48k": Case(
        {"KB per open stream, 48 KB prompt": "kb"}, per_stream, clients=1000, prompt_bytes=LONG
    ),
    "latency": Case(latency("1 KB"), added_latency, clients=1),
    "latency-48k": Case(latency("48 KB"), added_latency, clients=1, prompt_bytes=LONG),
    "latency-400k": Case(latency("400 KB"), added_latency, clients=1, prompt_bytes=AGENT, prompts="agent"),
    "everything": Case(
        cpu("request, everything on"), per_request, tenants=10, everything=True, only_hopwise=True
    ),
    "prompt-10x": Case(cpu("request, 480 KB prompt"), per_request, prompt_bytes=10 * LONG, only_hopwise=True),
    "clients-10x": Case(cpu("request, 320 clients"), per_request, clients=320, only_hopwise=True),
    "streams-10x": Case(cpu("relayed event, 2,000 streams"), per_event, clients=2000, only_hopwise=True),
    "replicas-10x": Case(cpu("request, 40 replicas"), per_request, replicas=40, only_hopwise=True),
    "tenants": Case(cpu("request, 10 tenants"), per_request, tenants=10, only_hopwise=True),
    "tenants-10000": Case(cpu("request, 10,000 tenants"), per_request, tenants=10_000, only_hopwise=True),
    "cache-hit": Case(cpu("cache hit"), per_request, prompts="same", only_hopwise=True),
    "stall": Case(STALLS, stall, only_hopwise=True),
    "locks": Case(locks("request, 1 KB"), per_request, only_hopwise=True),
    "locks-48k": Case(locks("request, 48 KB"), per_request, prompt_bytes=LONG, only_hopwise=True),
    "locks-400k": Case(
        locks("request, 400 KB"), per_request, prompt_bytes=AGENT, prompts="agent", only_hopwise=True
    ),
    "locks-event": Case(locks("event"), per_event, clients=200, only_hopwise=True),
    "one-thread": Case(throughput("one thread"), per_request, threads=1, only_hopwise=True),
    "two-threads": Case(throughput("two threads"), per_request, threads=2, only_hopwise=True),
}
USUAL_CASES = list(CASES)
# These need a machine with cores to spare for the clients and the replicas.
CASES |= {
    f"threads-{count}": Case(
        throughput(f"{count} threads") | locks(f"request, {count} threads"),
        per_request,
        clients=256,
        replicas=8,
        threads=count,
        only_hopwise=True,
    )
    for count in (1, 2, 4, 8, 16)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=USUAL_CASES, help="default: all but threads-N"
    )
    parser.add_argument("--gateways", nargs="+", choices=gateways.USUAL, default=list(gateways.USUAL))
    parser.add_argument("--hopwise", type=Path, help="the binary; default: a release build of this checkout")
    parser.add_argument(
        "--repeats", type=tools.count, default=3, help="the table gives their median; default 3"
    )
    parser.add_argument(
        "--seconds", type=tools.count, default=2, help="of load in each measurement; default 2"
    )
    parser.add_argument(
        "--out", type=Path, default=results.FOLDER / "cost.json", help="gets every measurement"
    )
    args = parser.parse_args()
    hopwise = tools.hopwise(args.hopwise)
    gateways.prepare(args.gateways)
    tools.program("wrk")

    # Cases and gateways take turns, so that a slow spell of the machine falls on all of them.
    trials = [
        (name, gateway)
        for _ in range(args.repeats)
        for name in args.cases
        for gateway in args.gateways
        if gateway == "hopwise" or not CASES[name].only_hopwise
    ]
    rows: list[results.Row] = []
    for name, gateway in trials:
        try:
            with Stage() as stage:
                figures = CASES[name].measure(Trial(CASES[name], gateway, hopwise, args.seconds, stage))
        except (RigError, OSError) as error:
            print(f"{name}, {gateway}: error: {error}", file=sys.stderr)
            continue
        print(
            f"{name}, {gateway}:", *(f"{key} {value:.1f}" for key, value in figures.items()), file=sys.stderr
        )
        rows.append({"case": name, "gateway": gateway, "figures": figures})
        results.save(args.out, "cost", rows)

    def cell(name: str, gateway: str, key: str) -> str:
        values = [row["figures"][key] for row in rows if (row["case"], row["gateway"]) == (name, gateway)]
        if not values:
            return "failed" if (name, gateway) in trials else ""
        median = statistics.median(values)
        return f"{median:,.0f}" if median >= 100 else f"{median:.3g}"

    lines = [
        [heading, *(cell(name, gateway, key) for gateway in args.gateways)]
        for name in args.cases
        for heading, key in CASES[name].rows.items()
        if any(name == tried for tried, _ in trials)
    ]
    print(results.table([["", *args.gateways], *lines]))
    return 0 if len(rows) == len(trials) else 1


if __name__ == "__main__":
    run_main(main)
