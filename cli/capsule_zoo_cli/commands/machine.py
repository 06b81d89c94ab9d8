"""``bench`` and ``doctor``."""

from typing import Any

import typer

from capsule_zoo_cli import options as shared
from capsule_zoo_cli.console import call_with_progress, offer_json, print_table, say
from capsule_zoo_cli.declaring import Commands, argument, option, switch

commands = Commands("This machine")

_BASELINES = {
    "layer": "einsum with every vote in memory",
    "routing": "the same layer on the reference backend, with every vote in memory",
    "model": "the same model with torch's convolutions and the reference backend",
    "step": "the same model with torch's convolutions and einsum routing",
    "convolution": "torch's own convolution",
}


@commands.add(
    "bench",
    argument(
        "suite",
        "`layer` (dynamic routing at several sizes), `routing` (every routing), `model` (a "
        "training step of every model), `step` (that of the two default models) or `convolution`.",
        default="layer",
        metavar="[WHAT]",
        autocompletion=lambda: list(_BASELINES),
    ),
    option(
        "--case",
        "NAME",
        "A layer: mnist, hybrid, 4608-children, 100-parents, or sizes as in `1152x8:10x16`. A "
        "routing's or a model's name. A convolution: first or primary. Repeatable.",
        list[str],
        name="names",
    ),
    option("--batch --batch-size", "N", "Repeatable.", list[int], name="batches"),
    option("--backend", "NAME", "Repeatable; all for a layer.", list[str], name="backends"),
    switch("--baseline/--no-baseline", "Measure plain torch too.", name="baseline", default=True),
    switch("--compile", "Measure it under torch.compile too, which is slow.", name="compiled"),
    option("--rounds", "N", "Turns that each backend takes.", int, default=3),
    shared.DEVICE,
    shared.JSON,
)
def bench(**arguments: Any) -> None:
    """Measure this machine's speed and memory, backend by backend, beside plain torch."""
    from capsule_zoo.benchmarking.bench import bench

    result = call_with_progress(bench, arguments)
    offer_json(result)
    machine, rows, suite = result["machine"], result["rows"], arguments["suite"]
    say(f"{machine['name']} ({machine['detail']}), torch {machine['torch']}, float32", style="bold")
    say(f"Best matrix product (GEMM): {machine['gemm_gflops']:,.0f} GFLOP/s")
    say(f"Baseline: {_BASELINES[suite]}\n" if arguments["baseline"] else "")
    if suite in ("routing", "model"):
        _print_rows(rows, suite, "case", "backend", "ran_on")
        if not arguments.get("compiled"):
            say("--compile adds the baseline under torch.compile, which takes far longer.")
        return
    for name, shape in dict.fromkeys((row["case"], row["shape"]) for row in rows):
        say(name if name == shape else f"{name}, {shape}", style="bold")
        _print_rows([row for row in rows if row["case"] == name], suite, "backend")


@commands.add("doctor", shared.JSON)
def doctor() -> None:
    """Show versions and devices, check every backend, and name plugins that fail to load.

    Exits with 1 if a kernel fails its check.
    """
    from capsule_zoo.benchmarking.doctor import diagnose

    found = diagnose()
    offer_json(found)
    versions = [(name, version or "none") for name, version in found["versions"].items()]
    print_table(("Package", "Version"), versions, text_columns=2)
    devices = [(d["device"], f"{d['name']} ({d['detail']})", d["auto"]) for d in found["devices"]]
    print_table(("Device", "What it is", "auto trains on"), devices, text_columns=3)
    checks = [
        (f"{c['kernel']} {c['variant']}".rstrip(), c["device"], c["status"], c["detail"])
        for c in found["checks"]
    ]
    print_table(("Kernel", "Device", "Self-check", "Detail"), checks, text_columns=4)
    for plugin in found["broken_plugins"]:
        say(plugin["error"], style="yellow")
    if not found["broken_plugins"]:
        say("Every installed plugin loads.")
    if not found["passed"]:
        advice = "For routing, pass --backend with one that passed; CAPSULE_ZOO_ISA=portable turns"
        say(f"A kernel failed its check. {advice} the convolution kernels off.", style="red")
        raise typer.Exit(1)
    say("Every kernel that can run here matches float64.", style="green")


def _print_rows(rows: list[dict[str, Any]], suite: str, *labels: str) -> None:
    columns = {label: (label.replace("_", " ").capitalize(), "{}") for label in labels} | {
        "batch": ("Batch", "{}"),
        "forward_ms": ("Forward ms", "{:,.1f}"),
        "training_ms": ("Step ms" if suite in ("step", "model") else "+ backward ms", "{:,.1f}"),
        "speedup": ("Speed-up", "{:.1f}x"),
        "over_compiled": ("Over compiled", "{:.1f}x"),
        "peak_mb": ("Peak MB", "{:,.0f}"),
        "gemm_share": ("Of GEMM", "{:.0%}"),
    }
    shown = [key for key in columns if any(row[key] is not None for row in rows)]
    cells = [
        ["-" if row[key] is None else columns[key][1].format(row[key]) for key in shown]
        for row in rows
    ]
    print_table([columns[key][0] for key in shown], cells, text_columns=len(labels))
    for row in rows:
        if row["skipped"]:
            say("Skipped {backend} for {case} at batch {batch}: {skipped}".format(**row))
