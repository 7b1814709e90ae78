"""A worker's own process. It runs no code of the user's, so it outlives a crash and can always end a hang.

The user's code runs in its child, the sandbox. On Linux that is a fork, which has torch imported already and so is
replaced in milliseconds. Elsewhere forking is unsafe, and each sandbox starts anew.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from pa_sim.errors import Error
from pa_sim.studies.answers import describe
from pa_sim.studies.workers import processes
from pa_sim.studies.workers.processes import Death
from pa_sim.studies.workers.simulator import Simulator
from pa_sim.studies.workers.worker import READY, Message

CONTEXT: Any = multiprocessing.get_context("fork" if processes.LINUX else "spawn")
SECONDS_BETWEEN_LOOKS = 0.1
# A look that comes this late means that the whole job was suspended, which is no fault of the call's.
SUSPENDED_AFTER_SECONDS = 2.0


def supervise(owner: int, messages: int, replies: int) -> None:
    """Reply to each message, until the `owner` process ends. Then leave nothing running."""
    gc.freeze()
    gc.enable()
    processes.adopt_orphans()
    try:
        with open(messages, "rb") as inbox, open(replies, "wb") as outbox:
            supervisor = Supervisor(psutil.Process(owner), (messages, replies))
            outbox.write(READY)
            while True:
                outbox.flush()
                pickle.dump(supervisor.reply(pickle.loads(pickle.load(inbox))), outbox)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError, psutil.NoSuchProcess):
        pass  # the owner has gone
    except BaseException:
        traceback.print_exc()
    finally:
        processes.kill_family(os.getpid())


class Stopwatch:
    """Which call is running and since when, in memory that outlasts the sandbox. It costs a call no message."""

    def __init__(self) -> None:
        self._shared = CONTEXT.RawArray("d", [-1.0, 0.0])
        self._imported: set[str] = set()

    def start(self, call: int) -> None:
        self._shared[1] = time.monotonic()  # first, so that a reader never pairs the new call with an old time
        self._shared[0] = call

    def stop(self) -> None:
        self._shared[0] = -1

    def read(self) -> tuple[int | None, float]:
        call = int(self._shared[0])
        return None if call < 0 else call, self._shared[1]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As an import hook, start the time again at each new module.

        Every new sandbox repeats an estimator's lazy imports. If they counted, one timeout could bring on the next.
        """
        if name not in self._imported:
            self._imported.add(name)
            self._shared[1] = time.monotonic()


class Supervisor:
    def __init__(self, owner: psutil.Process, private: Sequence[int]) -> None:
        self._owner, self._private = owner, private if CONTEXT.get_start_method() == "fork" else ()
        self._token, self._study = "", b""
        self._stopwatch = Stopwatch()
        self._sandbox: Any
        self._pipe: Connection
        self._loaded: str | None  # the token of the study that the sandbox has
        self._start()

    def reply(self, message: Message) -> bytes:
        if message.token != self._token:
            if message.study is None:
                return pickle.dumps(None)
            self._token, self._study = message.token, message.study
        if self._loaded is not None and (message.fresh or self._loaded != self._token):
            self._replace()
        processes.reap_orphans(spared=self._sandbox.pid)
        with suppress(OSError):  # if the sandbox is dead, the wait finds that out
            if self._loaded is None:
                self._loaded = self._token
                self._pipe.send_bytes(self._study)
            self._pipe.send_bytes(message.request)
        return self._wait(message.timeout or float("inf"))

    def _wait(self, timeout: float) -> bytes:
        # The job can be suspended at any line, or before this one, so each look is timed from the last.
        resumed = now = time.monotonic()
        pause = 0.0
        while True:
            before = now
            try:
                if self._pipe.poll(pause):
                    return self._pipe.recv_bytes()
                ended = not self._sandbox.is_alive()  # a child of its own may be holding the pipe open
            except (EOFError, OSError):
                self._sandbox.join(SECONDS_BETWEEN_LOOKS)
                ended = True
            if not processes.is_alive(self._owner):
                raise EOFError
            if (now := time.monotonic()) - before > SUSPENDED_AFTER_SECONDS:
                resumed = now
            call, began = self._stopwatch.read()
            left = timeout if call is None else max(began, resumed) + timeout - now
            if ended or left <= 0:
                return pickle.dumps(Death(self._replace(), call, now - began, timed_out=not ended))
            pause = min(left, SECONDS_BETWEEN_LOOKS)

    def _start(self) -> None:
        self._loaded = None
        self._stopwatch.stop()
        self._pipe, theirs = CONTEXT.Pipe()
        self._sandbox = CONTEXT.Process(target=_serve, args=(theirs, self._stopwatch, self._private))
        self._sandbox.start()
        theirs.close()

    def _replace(self) -> str:
        """End the sandbox with all that it started, and say how it ended."""
        processes.kill(processes.descendants(os.getpid() if processes.LINUX else self._sandbox.pid))
        self._sandbox.kill()
        self._sandbox.join()
        status = processes.status_of(self._sandbox.exitcode)
        self._sandbox.close()
        self._pipe.close()
        self._start()
        return status


def _serve(pipe: Connection, stopwatch: Stopwatch, inherited: Sequence[int]) -> None:
    """The sandbox: take a study, and then answer requests about it."""
    processes.end_with_parent()
    for descriptor in inherited:  # or else the owner would not notice the supervisor's end
        os.close(descriptor)
    multiprocessing.set_start_method(None, force=True)  # an estimator may choose its own
    sys.meta_path.insert(0, stopwatch)
    with suppress(EOFError):
        study, simulator = pipe.recv_bytes(), None
        while request := pipe.recv_bytes():
            try:
                simulator = simulator or _loaded(study)
                reply: object = simulator.answer(pickle.loads(request), timer=stopwatch)
            except Exception as error:
                reply = Error(str(error) if isinstance(error, Error) else f"A worker failed with {describe(error)}")
                reply.add_note(f"In the worker: {traceback.format_exc()}")
            sys.stdout.flush()
            pipe.send_bytes(pickle.dumps(reply))


def _loaded(study: bytes) -> Simulator:
    try:
        simulator: Simulator = pickle.loads(study)
    except Exception as error:
        raise Error(
            f"A worker could not load the study ({describe(error)}). Workers need the same versions of Python "
            "and of the installed packages that the study uses."
        ) from error
    return simulator
