"""What a study's runner costs: python -m experiments.benchmarks.studies [overhead workers memory capacity simdesign]

`workers` and `capacity` need Dask. `simdesign` needs an Rscript on the path that has the SimDesign package.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import median

import pyro
import pyro.distributions as dist

import pa_sim as pa
from experiments.benchmarks.timing import CPU, heading, row, timed

ESTIMATOR_SECONDS = 0.02
ROUNDS = 5

SIMDESIGN = """
generate <- function(condition, fixed_objects) {
  z <- rnorm(condition$n)
  x <- rbinom(condition$n, 1, plogis(z))
  data.frame(Z = z, X = x, Y = rnorm(condition$n, x + z))
}
analyse <- function(condition, dat, fixed_objects) c(value = mean(dat$Y), se = sd(dat$Y) / sqrt(nrow(dat)))
summarise <- function(condition, results, fixed_objects) c(bias = SimDesign::bias(results$value, 0.5))
run <- function(count) {
  SimDesign::runSimulation(SimDesign::createDesign(n = 200), count, generate, analyse, summarise, verbose = FALSE)
}
invisible(run(10))
cat(system.time(run(%d))[["elapsed"]])
"""


def model():
    z = pyro.sample("Z", dist.Normal(0.0, 1.0))
    x = pyro.sample("X", dist.Bernoulli(logits=z))
    pyro.sample("Y", dist.Normal(x + z, 1.0))


def nothing(data, seed):
    return 0.5, 0.1


def mean(data, seed):
    y = data["Y"].to_numpy()
    return y.mean(), y.std(ddof=1) / len(y) ** 0.5


def sleeping(data, seed):
    time.sleep(ESTIMATOR_SECONDS)
    return mean(data, seed)


def computing():
    """An estimator that does a fixed amount of arithmetic, which takes about 20 ms on this machine."""
    steps = int(1e6 * ESTIMATOR_SECONDS / median(seconds(sum, range(10**6)) for _ in range(21)))

    def estimator(data, seed):
        sum(range(steps))
        return mean(data, seed)

    return estimator


def study(estimator, replicates):
    return pa.Study(model, {"n": 200}, truth=lambda model: 0.5, estimators={"it": estimator}, replicates=replicates)


def run(estimator, replicates, **where):
    with tempfile.TemporaryDirectory() as folder:
        return study(estimator, replicates).run(folder, progress=False, **where)


def seconds(function, *arguments, **options):
    return timed(partial(function, *arguments, **options))[1]


def cluster(workers):
    """A client of a new cluster on loopback. Its scheduler runs in this process."""
    from distributed import Client

    return Client(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
    )


def overhead(replicates=200):
    """The bare loop neither draws data nor stores results, so the runner is charged for both."""
    estimator, data = computing(), study(mean, 1).data({"n": 200, "replicate": 0})
    rounds = [
        (seconds(lambda: [estimator(data, seed) for seed in range(replicates)]), seconds(run, estimator, replicates))
        for _ in range(ROUNDS)
    ]
    added = [100 * (ours / bare - 1) for bare, ours in rounds]
    call = 1000 * median(bare for bare, _ in rounds) / replicates
    spread = f"{min(added):.1f}% to {max(added):.1f}% over {ROUNDS} rounds"
    yield f"Time added to a bare loop of {replicates} calls of {call:.1f} ms", f"{median(added):.1f}% ({spread})"
    cost = median(seconds(run, nothing, 20_000) for _ in range(3)) / 20_000
    yield "Cost of a replicate whose estimator does nothing, with 200 rows drawn", f"{1e6 * cost:.0f} µs"


def workers(replicates=1000):
    estimator = computing()
    run(nothing, 1)
    alone = seconds(run, estimator, replicates)
    yield f"{replicates:,} replicates in one process", f"{alone:.1f} s"
    local = seconds(run, estimator, replicates, workers=2)
    yield "On two local workers, with their start", f"{local:.1f} s, {alone / local:.2f}x"
    with cluster(2) as client:
        remote = seconds(run, estimator, replicates, client=client)
    yield "On two new Dask workers, with their imports", f"{remote:.1f} s, {alone / remote:.2f}x"
    yield "Starting two local workers", f"{seconds(run, nothing, 2, workers=2):.1f} s"


def peak(replicates):
    run(nothing, replicates)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def memory():
    for replicates in (10_000, 100_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            yield f"Peak memory, {replicates:,} replicates", f"{fresh.submit(peak, replicates).result():.0f} MiB"


def capacity(count=16, replicates=8000):
    """An estimator that sleeps lets a few cores stand in for many. The limit is this process's own CPU time."""
    with cluster(count) as client:
        run(sleeping, 100 * count, client=client)
        (_, cpu), wall = timed(partial(timed, partial(run, sleeping, replicates, client=client), CPU))
        cost, busy = cpu / replicates, replicates * ESTIMATOR_SECONDS / (count * wall)
    yield f"Share of their time that {count} Dask workers spend in a 20 ms estimator", f"{busy:.0%}"
    yield "CPU time a replicate in the calling process, Dask's scheduler included", f"{1e6 * cost:.0f} µs"
    yield "Workers that it could therefore keep busy", f"{ESTIMATOR_SECONDS / cost:.0f}"


def simdesign(replicates=20_000):
    """The same study in both: draw 200 rows, take a mean and its standard error, and summarise."""
    title = f"{replicates:,} sample means, beside R's SimDesign"
    loading = ["Rscript", "-e", "library(SimDesign)"]
    if not shutil.which("Rscript") or subprocess.run(loading, capture_output=True).returncode:
        yield title, "skipped, for want of an Rscript that has it"
        return
    run(mean, 10)
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            command = ["Rscript", "-e", SIMDESIGN % replicates]
            theirs = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
        rounds.append((seconds(lambda: run(mean, replicates).summary()), float(theirs)))
    ours, theirs = map(median, zip(*rounds, strict=True))
    yield title, f"{ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f}x"


def main(names=()):
    parts = {part.__name__: part for part in (overhead, workers, memory, capacity, simdesign)}
    heading("Measurement", "Result")
    for name in names or parts:
        for what, result in parts[name]():
            row(what, result)


if __name__ == "__main__":
    main(sys.argv[1:])
