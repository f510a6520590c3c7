"""The trainer's way to the services, which each of Ray's agents keeps on its node's loopback.

A gate serves only this user. It never passes on a failure that comes from a service being down: it holds the request,
and sends it again. Where that cannot be done, or the client has stopped waiting, it reports the attempt as spoiled.
"""

import asyncio
import contextlib
import json
import re
import signal
import socket
import struct
import threading
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from rlslurm.runner import services
from rlslurm.runner.job import Job
from rlslurm.runner.services import Service, isolation
from rlslurm.runner.services.reply import REQUEST, Reply
from rlslurm.runner.services.streams import CHECK_SECONDS, FAILURES, pipe, receive, serve

DYING_SECONDS, CLOSING_SECONDS = 1, 0.05
"""A server that is going down can still pass its check for a moment. These are the pauses before one."""
SILENT_REQUESTS = 3
DOUBT_SECONDS = 10
"""A doubt reaches this far back from a client's leaving, to allow for the delay of the news of it."""
_TOO_LONG = "was down for longer than a request would wait"
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _before_leaving(asked_at: float, left_at: float) -> float:
    """A time after the training step before a request was saved, and before its client went on without an answer."""
    return max((asked_at + left_at) / 2, left_at - DOUBT_SECONDS)


class Copy:
    """One copy of a service, behind its keeper."""

    def __init__(self, node: str, address: str, key: str) -> None:
        self.node, self.address, self.key = node, address, key
        self.answered_at, self.slowest = 0.0, 1.0
        self.timeouts: list[tuple[float, bool]] = []
        """Since its last answer: when each client may have given up, and whether it had waited in utter silence."""

    async def _ask(self, request: str) -> tuple[Streams, int]:
        host, _, port = self.address.rpartition(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        # A reset leaves no port in TIME_WAIT, of which a few hundred requests a second would use up all.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.write(f"{self.key} {request}\n".encode())
        try:
            return (reader, writer), int(await reader.readline())
        except BaseException:
            writer.close()
            raise

    async def open(self) -> tuple[Streams, int] | None:
        """A connection to the service, and the number of its start."""
        with contextlib.suppress(*FAILURES):
            return await asyncio.wait_for(self._ask("open"), CHECK_SECONDS)
        return None

    async def is_sound(self, start: int, pause: float) -> bool:
        with contextlib.suppress(*FAILURES):
            (_, writer), _ = await asyncio.wait_for(self._ask(f"check {start} {pause}"), CHECK_SECONDS + pause + 2)
            writer.close()
            return True
        return False

    def answered(self, asked_at: float, now: float) -> None:
        self.answered_at, self.slowest, self.timeouts = now, max(self.slowest, now - asked_at), []

    def hangs_since(self, asked_at: float, left_at: float) -> float | None:
        """A client has given up. A server can pass its check and still answer nobody, as one with a stuck engine."""
        is_silent = self.answered_at < asked_at and left_at - asked_at > self.slowest
        self.timeouts.append((_before_leaving(asked_at, left_at), is_silent))
        return min(self.timeouts)[0] if sum(silent for _, silent in self.timeouts) >= SILENT_REQUESTS else None


class Gate:
    def __init__(self, service: Service, gates: "Gates") -> None:
        self.service, self.report, self.on_doubt, self.patience = service, gates.report, gates.on_doubt, gates.patience
        self.copies: list[Copy] = []
        self.doubts: dict[Call, float] = {}
        """The calls whose client has given up and which are not known to be harmless, each with a time before that."""
        self.warned: set[str] = set()

    def tell(self, kind: str, node: str, why: str) -> None:
        self.report(kind, json.dumps({"service": self.service.name, "node": node, "why": why}))

    def warn(self, node: str, why: str) -> None:
        if why not in self.warned:
            self.warned.add(why)
            self.tell("service-warning", node, why)

    async def let_in(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer, local = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
        if peer and isolation.is_own(peer, local):
            call = Call(self, reader, writer)
            try:
                await call.run()
            finally:
                call.client.cancel()
                self.doubts.pop(call, None)


class Call:
    """One connection of a client's."""

    def __init__(self, gate: Gate, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.gate, self.reader, self.writer = gate, reader, writer
        self.request = bytearray()
        """What the client has sent since the service last spoke."""
        self.reply: Reply | None = None
        self.asked_at = self.left_at = monotonic()
        self.was_held = self.was_repeated = False
        self.requests: asyncio.StreamWriter | None = None
        self.has_spoken = asyncio.Event()
        self.client = asyncio.create_task(self.listen())
        """This is done once the client has left."""

    @property
    def is_waiting(self) -> bool:
        return bool(self.request or (self.reply and not self.reply.is_whole))

    async def listen(self) -> None:
        while data := await receive(self.reader):
            self.asked_at = self.asked_at if self.request else monotonic()
            self.request += data
            self.has_spoken.set()
            if requests := self.requests:
                requests.write(data)
                if not REQUEST.match(self.request):  # It will never be sent again.
                    del self.request[64:]
                    with contextlib.suppress(OSError):
                        await requests.drain()
        self.left_at = monotonic()
        self.has_spoken.set()
        if self.is_waiting:
            self.gate.doubts[self] = _before_leaving(self.asked_at, self.left_at)
            self.gate.on_doubt()

    async def spoil(self, why: str) -> NoReturn:
        """The client is told nothing, since it would take a failure for a reward of 0."""
        self.gate.tell("spoiled", self.copy.node, why)
        while True:
            await asyncio.sleep(3600)

    async def run(self) -> None:
        while streams := await self.connect():
            if not await self.exchange(*streams):
                return
            while not self.request:  # The service has closed a connection that the client keeps for later.
                if self.client.done():
                    return
                self.has_spoken.clear()
                await self.has_spoken.wait()

    async def connect(self) -> Streams | None:
        """Wait for a copy that works. They take turns."""
        copies = self.gate.copies
        while True:
            copies[:] = copies[1:] + copies[:1]
            for self.copy in list(copies):
                if opened := await self.copy.open():
                    streams, self.start = opened
                    return streams
            self.was_held = True
            await asyncio.wait([self.client], timeout=0.25)
            if self.client.done():
                if self.request and copies:
                    await self.spoil(_TOO_LONG)
                return None
            # The other half is for the trainer's own queue, and for the answer.
            if self.request and copies and monotonic() - self.asked_at > self.gate.patience / 2:
                await self.spoil(_TOO_LONG)

    async def exchange(self, answers: asyncio.StreamReader, requests: asyncio.StreamWriter) -> bool:
        """Relay until either side ends. Say whether the call goes on, with a new connection to the service."""
        requests.write(bytes(self.request))
        self.requests, answer = requests, asyncio.create_task(receive(answers))
        try:
            while True:
                await asyncio.wait([self.client, answer], return_when=asyncio.FIRST_COMPLETED)
                if self.client.done():
                    if self.is_waiting:
                        await self.judge_leaving()
                        requests.write_eof()  # The client may have closed only its own direction.
                        self.writer.write(await answer)
                        await pipe(answers, self.writer)
                    return False
                if not (data := answer.result()):
                    return await self.judge_close()
                if self.request and re.match(rb"HTTP/1\.\d 5", data) and not await self.is_own_error():
                    return await self.repeat()
                self.pass_on(data)
                answer = asyncio.create_task(receive(answers))
                await self.writer.drain()
        finally:
            self.requests = None
            requests.close()
            answer.cancel()

    def pass_on(self, data: bytes) -> None:
        if self.request or not self.reply:
            self.copy.answered(self.asked_at, monotonic())
            self.reply, self.request = Reply(bytes(self.request)), bytearray()
        self.reply.feed(data)
        if self.reply.is_whole:
            self.was_held = self.was_repeated = False
        self.writer.write(data)

    async def is_own_error(self) -> bool:
        """Whether the service is sound, so that its failure concerns this one request."""
        if is_sound := await self.copy.is_sound(self.start, DYING_SECONDS):
            self.gate.warn(self.copy.node, "failed a request though it is up; the trainer got that failure")
        return is_sound

    async def judge_close(self) -> bool:
        if not self.is_waiting:
            return not (self.reply and self.reply.closes)
        if self.request or (self.reply and self.reply.is_cut_short):
            return not await self.is_own_error() and await self.repeat()
        return not await self.copy.is_sound(self.start, CLOSING_SECONDS) and await self.repeat()

    async def repeat(self) -> bool:
        if self.was_repeated:  # The request itself may be what kills the service.
            await self.spoil("went down twice over one request")
        if not REQUEST.match(self.request):
            await self.spoil("went down in the middle of an answer")
        self.was_held = self.was_repeated = True
        return True

    async def judge_leaving(self) -> None:
        copy, is_unanswered = self.copy, bool(REQUEST.match(self.request))
        if is_unanswered and (since := copy.hangs_since(self.asked_at, self.left_at)) is not None:
            self.gate.doubts[self] = since
            await self.spoil(f"answered nothing while {SILENT_REQUESTS} requests timed out")
        if self.was_held and (is_unanswered or (self.reply and self.reply.is_cut_short)):
            await self.spoil(_TOO_LONG)
        if not await copy.is_sound(self.start, CLOSING_SECONDS):
            await self.spoil("did not pass its check when a request had timed out")
        if is_unanswered and self.left_at - self.asked_at > copy.slowest:
            self.gate.warn(copy.node, "is up, but a client stopped waiting for it; the trainer got no answer")
        self.gate.doubts.pop(self, None)


class Gates:
    """The gates of one node. They have a thread of the agent's, so they outlive every process of the trainer's."""

    def __init__(self, job: Job, report: Callable[[str, str], object], patience: float) -> None:
        self.job, self.report, self.patience, self.loop = job, report, patience, asyncio.new_event_loop()
        self.gates = {service.name: Gate(service, self) for service in services.of(job)}
        self.is_in_doubt = False
        for gate in self.gates.values():
            server = socket.create_server((gate.service.host, gate.service.port))
            self.loop.run_until_complete(serve(server, gate.let_in))
        threading.Thread(target=self.run, daemon=True).start()

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.loop.run_forever()

    def route(self, name: str, node: str, address: str) -> None:
        """Add a copy. Of a service that is on each node, a gate uses only its own node's."""
        gate = self.gates[name]
        if gate.service.place != "each" or node == self.job.node:
            self.loop.call_soon_threadsafe(gate.copies.append, Copy(node, address, services.key(name)))

    def seconds_in_doubt(self) -> float:
        """For how long the trainer may have been without an answer that it needed."""
        now = monotonic()
        return now - min((since for gate in self.gates.values() for since in list(gate.doubts.values())), default=now)

    def on_doubt(self) -> None:
        if not self.is_in_doubt:
            self.report_doubt()

    def report_doubt(self) -> None:
        """At once when one arises, and then each second until none is left."""
        seconds = self.seconds_in_doubt()
        self.report("doubt-for", str(seconds))
        self.is_in_doubt = seconds > 0
        if self.is_in_doubt:
            self.loop.call_later(1, self.report_doubt)

    def settle(self) -> None:
        """Report once every client that has given up is known to have done no harm."""

        def look() -> None:
            if any(gate.doubts for gate in self.gates.values()):
                self.loop.call_later(0.1, look)
            else:
                self.report("settle", "0")

        self.loop.call_soon_threadsafe(self.loop.call_later, 0.1, look)
