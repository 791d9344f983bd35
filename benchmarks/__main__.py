"""Reruns the CPU benchmarks, and rewrites the tables and the chart in docs/benchmarks.md."""

import argparse
import json
import re
import subprocess
import sys

from matplotlib.figure import Figure

from benchmarks import harness

DOCS = harness.RESULTS.parent.parent / "docs"
MARKER = "<!-- `python -m benchmarks` writes everything below this line. -->"
# Each area's title, and a pattern for the jobs that the page shows. It has every one that a peer
# wins at its own job.
AREAS = {
    "programs": (
        "Ordinary JAX",
        r"heat|a Yee|D2Q9|Harris|conjugate|a multigrid|JAX-CFD|Veros|XLB|`grad.*Jacobi|the worst",
    ),
    "stepping": ("Time stepping", r".* steps$(?<!200 steps)"),
    "gradients": ("Gradients of loops", r"2-D wave.*constant|3-D elasticity|a seismic"),
    "schedules": ("Schedules and the choice of back end", r".*the worst"),
    "stencils": ("Single stencils", r"5-point, 4096x4096$|pullback.*edge$|31x31|first|a repeated"),
    "sweeps": ("Sweeps", r"Gauss-Seidel, 2048² f..$|time warping|Floyd"),
    "kernels": (
        "Branches, channels, random numbers and other types",
        r"24 neigh|colour.*last|`jax.random|16K|the Ising|complex|heat in bfloat16",
    ),
    "windows": (
        "Large windows",
        r"median \d|minimum 31|mean|Gaussian|bilateral|Harris|(gaussian|median|minimum)_filter\("
        r"|rolling.median.* 101|first call of a 101x101 median",
    ),
    "masks": ("Masked loops", r"Mandelbrot, |Ei.*magnitudes|100 trips.*, 1K scalars|gradients"),
    "views": ("Strided views", r"rolling|weighted|diagonals.*32, donated, array"),
    "rings": ("Ring buffers", r"eager ring_insert, NumPy|RingBuffer|an insert|sample 1,024$"),
    "replay": ("Replay memories", r"(insert|the same|append).*, 4 wide|.*one array|32 such"),
    "recurrences": (
        "Recurrences",
        r"EMA.*last|sosfilt.*f64|lfilter|Kalman|ewm.*1,000,000|an eager.*state.* 256",
    ),
    "sharding": ("Several devices", r"Jacobi"),
}
# The area, the job, its peers, and a short name.
HEADLINES = [
    ("programs", "heat by `roll`, 2048², 50 steps", ["plain JAX"], "fuse: heat"),
    ("programs", "the same on (9, 1024, 448)", ["plain JAX"], "fuse: lattice Boltzmann"),
    (
        "programs",
        "conjugate gradients, 2048², 10 steps",
        ["plain JAX"],
        "fuse: a CG solver",
    ),
    ("stepping", "Jacobi, 4096², 50 steps", ["Devito", "plain JAX"], "Jacobi"),
    ("stepping", "Gray-Scott, 2048², wrap, 50 steps", ["Devito", "plain JAX"], "Gray-Scott"),
    ("stepping", "acoustic wave, order 8, 256³, 20 steps", ["Devito", "plain JAX"], "3-D wave"),
    (
        "gradients",
        "2-D wave, 1500², 144 steps, constant",
        ["checkpointed scan"],
        "a wave's gradient",
    ),
    ("gradients", "a seismic shot, order 8, 400x1200, 1,024 steps", ["Devito"], "seismic gradient"),
    ("stencils", "5-point, 4096x4096", ["numba"], "one stencil"),
    ("sweeps", "Gauss-Seidel, 2048² f32", ["numba"], "Gauss-Seidel"),
    ("windows", "median 15x15, 2048² uint8", ["OpenCV"], "median filter"),
    ("windows", "Gaussian of sigma 2, 2048² RGB f32", ["OpenCV"], "Gaussian"),
    (
        "masks",
        "Mandelbrot, 1024², 1,000 trips, f32",
        ["numba.vectorize, parallel", "jax.vmap"],
        "Mandelbrot",
    ),
    ("views", "rolling.max, 4M f64, window 1,024", ["bottleneck"], "rolling maximum"),
    ("rings", "RingBuffer.append, with flushes", ["donated update"], "ring append"),
    (
        "replay",
        "the same with priorities and their update, 4 wide",
        ["flashbax"],
        "replay by priority",
    ),
    ("recurrences", "sosfilt, 4 sections, 256x100,000 f64", ["SciPy"], "sosfilt"),
]
# The title of each plot of time against size, and how the names of its jobs start.
CURVES = {
    "minimum, 2048² uint8": "curve: minimum, ",
    "mean, 2048² f32": "curve: mean, ",
    "median, 2048² uint8": "curve: median, ",
    "rolling median, 1M f64": "rolling.median, 1M f64, window ",
}


def section(title, shown, record):
    lines = [f"## {title}", "", f"{record['machine']}.", ""]
    lines += ["| job | jaxstencil | peers: their time, and its ratio to ours |", "|---|---|---|"]
    for row in record["rows"]:
        if not re.match(shown, row["job"]):
            continue
        if "peers" not in row:
            lines.append(f"| {row['job']} | {harness.rounded(row['value'])} {row['unit']} | |")
            continue
        peers = [
            f"{name} {harness.duration(time)} (**{harness.rounded(time / row['seconds'])}x**)"
            for name, time in row["peers"].items()
        ]
        lines.append(f"| {row['job']} | {harness.duration(row['seconds'])} | {'; '.join(peers)} |")
    return "\n".join(lines)


def draw(records):
    ratios = {}
    for area, job, peers, name in HEADLINES:
        row = next(row for row in records[area]["rows"] if row["job"] == job)
        ratios |= {f"{name}, against {p}": row["peers"][p] / row["seconds"] for p in peers}
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{harness.rounded(ratio)}x" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlabel="times as fast as the peer", xlim=(0.4, 2 * max(ratios.values())))
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "benchmarks.png", dpi=90)


def draw_curves(rows):
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (title, prefix) in zip(figure.subplots(1, len(CURVES)), CURVES.items()):
        points = [row for row in rows if row["job"].startswith(prefix)]
        sizes = [int(row["job"].removeprefix(prefix).replace(",", "")) for row in points]
        times = [{"jaxstencil": row["seconds"]} | row["peers"] for row in points]
        for name in times[0]:
            axes.loglog(sizes, [1e3 * each[name] for each in times], "o-", label=name)
        axes.set(title=title, xlabel="side of the window", ylabel="ms", ylim=(0.1, 300))
        axes.set_xticks(sizes, sizes, fontsize=8, rotation=45)
        axes.minorticks_off()
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "windows.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", help=f"some of {', '.join(AREAS)} (default: all)")
    parser.add_argument("--redraw", action="store_true", help="run nothing; use the saved results")
    options = parser.parse_args()
    if unknown := set(options.areas) - set(AREAS):
        parser.error(f"no area is called {sorted(unknown)}")
    for area in [] if options.redraw else options.areas or AREAS:
        # A process each, since peers leave threads spinning and sharding needs its own devices.
        subprocess.run([sys.executable, "-m", f"benchmarks.{area}"], check=True)
    records = {area: json.loads((harness.RESULTS / f"{area}.json").read_text()) for area in AREAS}
    page = DOCS / "benchmarks.md"
    sections = [section(*AREAS[area], records[area]) for area in AREAS]
    page.write_text("\n\n".join([page.read_text().partition(MARKER)[0] + MARKER, *sections]) + "\n")
    draw(records)
    draw_curves(records["windows"]["rows"])


if __name__ == "__main__":
    main()
