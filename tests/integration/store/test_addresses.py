"""Redis behind Sentinels and TLS, with real servers."""

import asyncio
import signal
from contextlib import ExitStack, suppress
from urllib.parse import quote

import pytest
import redis
import trustme

from cairn_cli.processes import free_ports
from cairn_cli.redis_server import find_redis_server
from cairn_store.connection import Connection, StoreUnavailable
from tests.rigs.services import eventually, service

WRITE = "redis.call('SET', 'written', ARGV[1]) return redis.call('INFO', 'server')"
PASSWORD = "p@ss/word"


class Servers(ExitStack):
    def __init__(self, folder, tls):
        super().__init__()
        self.folder, self.tls, self.processes, authority = folder, tls, {}, trustme.CA()
        self.authority = authority.cert_pem.bytes().decode()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")

    def start(self, *lines, sentinel=False):
        [port] = free_ports(1)
        own = self.folder / "own.pem"
        tls = [f"tls-port {port}", "port 0", f"tls-cert-file {own}", f"tls-key-file {own}", "tls-auth-clients no"]
        tls += [f"tls-ca-cert-file {self.folder / 'ca.pem'}", "tls-replication yes"]
        config = self.folder / f"{port}.conf"
        listening = ["bind 127.0.0.1", f"dir {self.folder}", *(tls if self.tls else [f"port {port}"])]
        config.write_text("\n".join([*listening, *lines]))
        command = [str(find_redis_server()), str(config), *["--sentinel"] * sentinel]
        self.processes[port] = self.enter_context(service(command, port)).process
        return port

    def data(self, *lines):
        return self.start(f"requirepass {PASSWORD}", f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0", *lines)

    def until(self, port, password, holds):
        settings = {"ssl": self.tls, "ssl_ca_data": self.authority, "retry": None}

        def ask():
            with suppress(redis.RedisError), redis.Redis("127.0.0.1", port, password=password, **settings) as client:
                return holds(client)

        eventually(ask)


async def written_to(connection, port):
    async with asyncio.timeout(60):
        while True:
            with suppress(StoreUnavailable):
                if f"tcp_port:{port}" in await connection.run(WRITE, "a"):
                    return True
            await asyncio.sleep(0.1)


@pytest.mark.parametrize(("tls", "fault"), [(False, signal.SIGKILL), (True, signal.SIGSTOP)])
async def test_calls_follow_a_failover_past_a_sentinel_that_is_gone(tmp_path, tls, fault):
    with Servers(tmp_path, tls) as servers:
        primary = servers.data()
        replica = servers.data(f"replicaof 127.0.0.1 {primary}")
        servers.until(replica, PASSWORD, lambda client: client.info()["master_link_status"] == "up")
        watch = [
            f"monitor main 127.0.0.1 {primary} 1",
            f"auth-pass main {PASSWORD}",
            "down-after-milliseconds main 1500",
        ]
        sentinel = servers.start("requirepass watcher", *(f"sentinel {line}" for line in watch), sentinel=True)
        servers.until(sentinel, "watcher", lambda client: client.sentinel_slaves("main")[0]["master-port"] == primary)

        hosts = f"127.0.0.1:{free_ports(1)[0]},127.0.0.1:{sentinel}"
        options = "sentinel_password=watcher" + (f"&ssl_ca_data={quote(servers.authority, '')}" if tls else "")
        connection = Connection(f"redis{'s' * tls}+sentinel://:{quote(PASSWORD, '')}@{hosts}/main/2?{options}")
        assert await written_to(connection, primary)
        await connection.check()
        for _ in range(2):  # More calls than connections.
            await asyncio.gather(*(connection.run(WRITE, "b") for _ in range(300)), return_exceptions=tls)
        servers.processes[primary].send_signal(fault)
        try:
            assert await written_to(connection, replica)
            assert await connection.run("return redis.call('INFO', 'keyspace'):match('db%d')") == "db2"
        finally:
            servers.processes[primary].kill()
            await connection.close()


async def test_a_certificate_must_come_from_a_known_authority(tmp_path):
    with Servers(tmp_path, tls=True) as servers:
        port = servers.data()
        servers.until(port, PASSWORD, lambda client: client.ping())
        url = f"rediss://:{quote(PASSWORD, '')}@127.0.0.1:{port}"
        trusting, doubting = Connection(f"{url}?ssl_ca_certs={tmp_path / 'ca.pem'}"), Connection(url)
        assert await written_to(trusting, port)
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            await doubting.check()
        await trusting.close()
        await doubting.close()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sentinel://:secret@one/main", r"redis\+sentinel://"),
        ("redis+sentinel://:secret@one:26379", "the primary's name"),
        ("redis+sentinel://:secret@one:port/main", "each Sentinel's address"),
        ("redis+sentinel://:secret@one,/main", "each Sentinel's address"),
    ],
)
def test_a_mistyped_url_is_explained_and_not_quoted(url, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        Connection(url)
    assert "secret" not in str(raised.value)
