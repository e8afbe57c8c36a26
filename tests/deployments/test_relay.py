"""The relay from a proxy to Routers, and the link beneath it."""

import asyncio
import json

import pytest

from leadout.deployments.link import Address, Link, LinkServer, ListedReplica
from leadout.deployments.relay.client import RouterClients
from leadout.deployments.relay.heap_trimmer import HeapTrimmer
from leadout.deployments.relay.server import RelayServer
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS as TIMEOUTS
from tests.deployments.pipes import Host, join
from tests.deployments.simulated_time import in_simulated_time, now

KEY = b"shared by all"


class Router(Host):
    """Echoes a body a byte a second, or does what the path says."""

    def __init__(self, name, node):
        super().__init__()
        self.listing = ListedReplica(name, node, Address(name, 0, KEY))
        self.server = RelayServer(self._app)
        self.num_served = 0

    async def _app(self, scope, receive, send):
        self.num_served += 1
        body = b""
        more_body = scope["path"] != "/unread"
        while more_body:
            message = await receive()
            body += message["body"]
            more_body = message["more_body"]
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for byte in body:
            await asyncio.sleep(1)
            await send({"type": "http.response.body", "body": bytes([byte]), "more_body": True})
        if scope["path"] == "/crash":
            raise RuntimeError("a bug")
        await send({"type": "http.response.body", "body": b""})


class Proxy(Host):
    def __init__(self, *nodes):
        super().__init__()
        self.routers = [Router(str(index), node) for index, node in enumerate(nodes)]
        self.clients = RouterClients("here", connect=self._connect)

    async def choose(self):
        return await self.clients.choose([router.listing for router in self.routers])

    def _connect(self, link, address):
        router = self.routers[int(address.host)]
        join(link, self, router.server.accept(KEY), router)


class Call:
    """One HTTP request, as a web server presents it."""

    def __init__(self, proxy, *parts, path="/"):
        self.unread = asyncio.Queue()
        for index, part in enumerate(parts, 1):
            self.unread.put_nowait({"type": "http.request", "body": part, "more_body": index < len(parts)})
        self.sent = []
        self.task = asyncio.create_task(self._run(proxy, {"type": "http", "path": path, "headers": []}))

    async def outcome(self):
        """The status, the body, and whether the response was completed."""
        await self.task
        start, *parts = self.sent
        is_complete = bool(parts) and not parts[-1].get("more_body")
        return start["status"], b"".join(part["body"] for part in parts), is_complete

    async def _run(self, proxy, scope):
        async def send(message):
            self.sent.append(message)

        client = await proxy.choose()
        await client.relay(scope, self.unread.get, send)


@in_simulated_time
async def test_requests_share_one_connection_and_keep_their_own_bytes():
    proxy = Proxy("here")
    calls = [Call(proxy, b"ab", b"", b"%d" % number) for number in range(20)]
    for number, call in enumerate(calls):
        assert await call.outcome() == (200, b"ab%d" % number, True)
    assert len(proxy.ends) == 1


@in_simulated_time
async def test_a_body_that_the_router_does_not_read_stays_with_the_client():
    call = Call(Proxy("here"), *[b"x"] * 10, path="/unread")
    assert await call.outcome() == (200, b"", True)
    assert call.unread.qsize() == 9


@pytest.mark.parametrize("who_leaves", ["client", "proxy"])
@in_simulated_time
async def test_a_request_is_cancelled_when_its_client_or_its_proxy_leaves(who_leaves):
    proxy = Proxy("here")
    call = Call(proxy, b"a long reply")
    await asyncio.sleep(2.5)
    assert proxy.routers[0].server.num_requests == 1
    (link,) = proxy.routers[0].server.proxies
    if who_leaves == "client":
        call.unread.put_nowait({"type": "http.disconnect"})
    else:
        proxy.break_connections()
    await asyncio.sleep(0.01)
    assert not link.requests
    assert await call.outcome() == (200, b"a ", False)


@in_simulated_time
async def test_a_failure_mid_response_leaves_it_incomplete_and_is_logged(caplog):
    assert await Call(Proxy("here"), b"ab", path="/crash").outcome() == (200, b"ab", False)
    assert "a bug" in caplog.text


@in_simulated_time
async def test_a_frozen_routers_requests_get_a_503_and_new_ones_go_elsewhere():
    proxy = Proxy("here", "elsewhere")
    await Call(proxy, b"").outcome()
    proxy.routers[0].freeze()
    stuck = Call(proxy, b"")
    await asyncio.sleep(4)
    assert await Call(proxy, b"").outcome() == (200, b"", True)
    status, body, _ = await stuck.outcome()
    assert (status, json.loads(body)["error"]["type"]) == (503, "server_error")
    assert now() <= TIMEOUTS.silence_s + TIMEOUTS.heartbeat_s


@in_simulated_time
async def test_routers_on_the_proxys_node_take_turns_and_the_others_wait():
    proxy = Proxy("here", "elsewhere", "here")
    await proxy.choose()
    await asyncio.sleep(0.01)
    for _ in range(6):
        await Call(proxy, b"").outcome()
    assert [router.num_served for router in proxy.routers] == [3, 0, 3]


@in_simulated_time
async def test_a_draining_router_finishes_its_responses_and_gets_no_more():
    proxy = Proxy("here")
    call = Call(proxy, b"abcde")
    await asyncio.sleep(1)
    draining = asyncio.create_task(proxy.routers[0].server.drain())
    await asyncio.sleep(1)
    assert await proxy.choose() is None
    await draining
    proxy.routers[0].break_connections()
    assert await call.outcome() == (200, b"abcde", True)
    assert await proxy.choose() is None


@in_simulated_time
async def test_memory_is_handed_back_once_after_a_burst_and_never_for_a_few_requests(monkeypatch):
    trimmed_at = []
    monkeypatch.setattr(
        "leadout.deployments.relay.heap_trimmer.release_memory", lambda: trimmed_at.append(now())
    )
    proxy = Proxy("here")
    for size in 10, 500:
        await asyncio.gather(*(Call(proxy, b"abc").outcome() for _ in range(size)))
    await asyncio.sleep(60)
    assert trimmed_at == [pytest.approx(6.5, abs=0.6)]


@in_simulated_time
async def test_memory_is_handed_back_again_once_the_tail_of_a_huge_burst_has_gone(monkeypatch):
    trimmed_at = []
    monkeypatch.setattr(
        "leadout.deployments.relay.heap_trimmer.release_memory", lambda: trimmed_at.append(now())
    )
    trimmer = HeapTrimmer()
    for _ in range(10_000):
        trimmer.note_opened()
    for num_closed in 9_000, 1_000:
        for _ in range(num_closed):
            trimmer.note_closed()
        await asyncio.sleep(10.5)
    assert trimmed_at == pytest.approx([1, 11])


class Recorder(Link):
    def __init__(self, key, is_client):
        super().__init__(key, TIMEOUTS, is_client)
        self.events = asyncio.Queue()

    def message_received(self, message):
        self.events.put_nowait(message)

    def closed(self):
        self.events.put_nowait("closed")


@pytest.mark.parametrize("knows_key", [True, False])
def test_over_tcp_messages_of_any_size_arrive_in_order_but_only_with_the_key(knows_key):
    messages = [1, bytes(3_000_000), "three"]

    async def exchange():
        accepted = asyncio.Queue()

        def accept(key):
            link = Recorder(key, is_client=False)
            accepted.put_nowait(link)
            return link

        server = LinkServer("127.0.0.1", accept)
        client = Recorder(server.address.key if knows_key else b"wrong", is_client=True)
        client.connect(server.address.host, server.address.port)
        for message in messages:
            client.send(message)
        events = (await accepted.get()).events
        received = [await events.get() for _ in range(len(messages) if knows_key else 0)]
        if knows_key:
            client.close()
        received.append(await events.get())
        await server.stop_listening()
        return received

    expected = [*messages, "closed"] if knows_key else ["closed"]
    assert asyncio.run(asyncio.wait_for(exchange(), 60)) == expected
