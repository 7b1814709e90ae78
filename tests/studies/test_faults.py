"""Real processes crash, hang and are killed. The table is that of a clean run, with exactly those failures."""

import ctypes
import faulthandler
import os
import random
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from pandas.testing import assert_frame_equal

import pa_sim as pa
from pa_sim.studies.workers import worker
from tests.studies import toy
from tests.studies.processes import has_ended, running, wait_for
from tests.studies.toy import mean

GRID = {"n": [5, 6], "shift": 0}
# Far above what a sound call takes, even on a loaded machine.
TIMEOUT = 3.0


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    ctypes.string_at(0)


def hang():
    """In C and with the interpreter's lock held, so that no thread or handler of this process can step in."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGALRM})
    ctypes.PyDLL(None).sleep(1000)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def start_daemon(log):
    """Start a process that leaves both its parent and its process group."""
    subprocess.run(["sh", "-c", f"sleep 1000 & echo $! >> {log}"], check=True, start_new_session=True)


def logged(log):
    return [int(pid) for pid in log.read_text().split()] if log.exists() else []


def study(faults=None, **changes):
    """Its estimator "bad" is the mean, but first does what `faults` has for its seed."""

    def bad(data, seed):
        (faults or {}).get(seed, lambda: None)()
        return mean(data, seed)

    # None of these needs an import, which every new process would spend time on.
    estimators = {"before": lambda data, seed: random.random(), "bad": bad, "after": toy.fragile}
    return toy.study(**{"grid": GRID, "estimators": estimators, "replicates": 40, **changes})


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return study().run(tmp_path_factory.mktemp("clean")).to_frame()


@pytest.fixture
def seeds(clean):
    return clean.seed.unique().tolist()


@pytest.fixture(params=["local", "dask"])
def where(request):
    return {"workers": 2} if request.param == "local" else {"client": request.getfixturevalue("threaded")}


def check(results, clean, errors):
    frame = results.to_frame()
    failed = (clean.estimator == "bad") & clean.seed.isin(errors)
    assert_frame_equal(frame[~failed], clean[~failed], check_exact=True)
    assert dict(zip(frame.seed[failed], frame.error[failed], strict=True)) == errors
    assert frame.estimate[failed].isna().all()
    assert frame.replicate.equals(clean.replicate)


def test_crashes_and_hangs_are_exactly_the_failures(tmp_path, clean, seeds, where):
    log, folder = tmp_path / "log", tmp_path / "results"
    crash = "ProcessCrash: the call's process ended with "
    faults = {
        seeds[0]: (segfault, crash + "SIGSEGV"),
        seeds[17]: (lambda: (start_daemon(log), os._exit(3)), crash + "exit code 3"),
        seeds[18]: (lambda: (start_daemon(log), hang()), "TimeoutError: the call passed its timeout of 3 s"),
        seeds[50]: (kill_self, crash + "SIGKILL, as when memory runs out"),
        seeds[-1]: (lambda: os._exit(0), crash + "exit code 0"),
    }
    faulty = study({seed: fault for seed, (fault, _) in faults.items()})
    errors = {seed: error for seed, (_, error) in faults.items()}
    check(results := faulty.run(folder, timeout=TIMEOUT, **where), clean, errors)
    assert "'bad' failed 4 times, first with: ProcessCrash" in repr(results)
    assert "'bad' failed once, first with: TimeoutError" in repr(results)
    assert len(logged(log)) == 3  # a crash is tried again, and a hang is not
    wait_for(lambda: all(map(has_ended, logged(log))))

    def refuse():
        raise KeyboardInterrupt

    # Without workers, a check that replayed these calls would end the run.
    check(study(dict.fromkeys(errors, refuse)).run(folder), clean, errors)
    check(study().run(folder, retry=True), clean, {})


def test_a_lost_worker_is_never_blamed_on_the_estimator(tmp_path, clean, seeds, where):
    def at_first(times, name, fault):
        def attempt():
            if len(logged(tmp_path / name)) < times:
                with open(tmp_path / name, "a") as log:
                    print(os.getpid(), file=log)
                fault()

        return attempt

    def kill_the_supervisor():
        os.kill(os.getppid(), signal.SIGKILL)
        hang()

    faults = {
        seeds[5]: at_first(3, "sandbox", kill_self),
        seeds[30]: at_first(1, "supervisor", kill_the_supervisor),
        seeds[60]: at_first(1, "once", segfault),
    }
    check(study(faults).run(tmp_path / "results", **where), clean, {})
    pids = [pid for name in ("sandbox", "supervisor", "once") for pid in logged(tmp_path / name)]
    assert len(pids) == 5
    wait_for(lambda: all(map(has_ended, pids)))


def test_a_call_is_not_blamed_for_a_process_that_another_spoilt(tmp_path, threaded):
    def spoiler(model, seed):
        os.environ["SPOILT"] = "yes"
        return 0.0

    def victim(model, seed):
        return segfault() if "SPOILT" in os.environ else 1.0

    spoilt = pa.Study(toy.model, estimators={"spoiler": spoiler, "victim": victim}, replicates=6)
    assert spoilt.run(tmp_path, client=threaded).to_frame().estimate.tolist() == [0] * 6 + [1] * 6


def test_a_truth_that_crashes_stops_the_run_and_is_named(tmp_path, threaded):
    with pytest.raises(pa.Error, match=r"lost 5 times on the model and the truth of the cell n=6.*SIGSEGV"):
        study(truth=lambda model: segfault()).run(tmp_path, client=threaded)


def test_the_timeout_counts_neither_the_truth_nor_imports_nor_earlier_calls(tmp_path, threaded):
    for name in "abcd":
        (tmp_path / f"slow_{name}.py").write_text(f"import time; time.sleep({TIMEOUT / 3})")

    def importer(model, seed):
        sys.path.append(str(tmp_path))
        return len([__import__(f"slow_{name}") for name in "abcd"])

    slow = pa.Study(
        toy.model, truth=lambda model: time.sleep(TIMEOUT + 0.2) or 4, estimators={"a": importer}, replicates=1
    )
    assert slow.run(tmp_path / "results", client=threaded, timeout=TIMEOUT).summary().bias.tolist() == [0]


def test_a_suspended_job_does_not_time_out(tmp_path, monkeypatch):
    """The supervisor dawdles between its looks here, so that is where the suspension finds it."""

    def suspended(model, seed):
        both = f"{os.getppid()} {os.getpid()}"
        time.sleep(0.1)
        subprocess.run(["sh", "-c", f"kill -STOP {both}; sleep {TIMEOUT + 0.2}; kill -CONT {both}"], check=True)
        time.sleep(1.5)
        return 1.0

    dawdling = """import time, pa_sim.studies.workers.supervisor as s
s.min = lambda *pauses: time.sleep(0.4) or 0
from pa_sim"""
    monkeypatch.setattr(worker, "PROGRAM", worker.PROGRAM.replace("from pa_sim", dawdling))
    results = pa.Study(toy.model, estimators={"a": suspended}, replicates=1).run(tmp_path, timeout=TIMEOUT)
    assert results.to_frame().estimate.tolist() == [1]


def test_stored_results_whose_replays_all_time_out_are_not_continued_unchecked(tmp_path, threaded):
    pa.Study(toy.model, estimators={"a": lambda model, seed: 1.0}, replicates=1).run(tmp_path)
    changed = pa.Study(toy.model, estimators={"a": lambda model, seed: hang()}, replicates=2)
    with pytest.raises(pa.Error, match=r"every replay of them timed out.*trust=\['a'\]"):
        changed.run(tmp_path, client=threaded, timeout=0.05)


def test_a_timeout_alone_starts_a_worker_and_leaves_none(tmp_path, monkeypatch, capfd):
    """Sandboxes are spawned here, as they are where Linux's fork is not to be had."""

    def last(model, seed):
        print("printed in a worker")
        return os.getpid()

    elsewhere = "import pa_sim.studies.workers.processes as p; p.LINUX = False\nfrom pa_sim"
    monkeypatch.setattr(worker, "PROGRAM", worker.PROGRAM.replace("from pa_sim", elsewhere))
    before = psutil.Process().children()
    estimators = {"hang": lambda model, seed: hang(), "last": last}
    frame = pa.Study(toy.model, estimators=estimators, replicates=1).run(tmp_path, timeout=TIMEOUT).to_frame()
    assert frame.error[0].startswith("TimeoutError")
    assert set(psutil.Process().children()) <= set(before)
    wait_for(lambda: has_ended(int(frame.estimate[1])))
    assert "printed in a worker" in capfd.readouterr().err


def test_an_estimator_may_start_processes_of_its_own(tmp_path, threaded):
    def parallel(model, seed):
        import multiprocessing

        multiprocessing.set_start_method("fork")
        with multiprocessing.Pool(1) as pool:
            return pool.apply(abs, [-2.0])

    results = pa.Study(toy.model, estimators={"parallel": parallel}, replicates=1).run(tmp_path, client=threaded)
    assert results.to_frame().estimate.tolist() == [2]


DRIVER = """
import os, sys
import pa_sim as pa
from tests.studies import test_faults as faults, toy

def stuck(model, seed):
    faults.start_daemon({log!r})
    with open({log!r}, "a") as log:
        print(os.getpid(), os.getppid(), file=log)
    faults.hang()

study = pa.Study(toy.model, estimators={{"stuck": stuck}}, replicates=1)
"""


def test_nothing_is_left_running_after_the_driver_is_killed(tmp_path, where):
    """One worker is stuck in C with a daemon of its own, and any other is idle."""
    log, file = tmp_path / "log", tmp_path / "driver.py"
    file.write_text(DRIVER.format(log=str(log)))
    place = ["--scheduler", where["client"].scheduler.address] if "client" in where else ["--workers", 2]
    command = ["-m", "pa_sim", "study", f"{file}:study", "--folder", tmp_path / "results", *place]
    with running(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}) as driver:
        wait_for(lambda: len(logged(log)) == 3)
        family = psutil.Process(psutil.Process(logged(log)[-1]).ppid()).children(recursive=True)
        driver.kill()
    assert set(logged(log)) <= {process.pid for process in family}
    wait_for(lambda: all(has_ended(process.pid) for process in family))
