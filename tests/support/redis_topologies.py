"""Real replicated Redis servers on loopback: a primary with replicas, Sentinel, and a cluster."""

import signal
from contextlib import ExitStack, suppress
from functools import partial

import redis
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from tests.support.processes import RedisProcess, find_free_port, wait_until
from tests.support.redis_proxy import RedisProxy

SERVICE_NAME = "models"

# Over a Sentinel's ping period, or it would take a newly promoted primary for failed.
_FAILURE_TIMEOUT_MS = 1500
_REPLICATION_OPTIONS = ("--repl-diskless-sync-delay", "0", "--appendonly", "yes")


class ProxiedNode(RedisProcess):
    """Every other process knows it by the port of its `proxy`."""

    def __init__(self, directory, *options, announce_option="--replica-announce-port"):
        self.proxy = RedisProxy()
        options = (*_REPLICATION_OPTIONS, announce_option, str(self.proxy.port), *options)
        super().__init__(directory, *options)
        self.proxy.target_port = self.port
        self.is_suspended = False
        # A Sentinel closes every client's connection when it reconfigures a node.
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 2))

    def fetch_replication_info(self):
        if not self.is_suspended:
            with suppress(redis.ConnectionError):
                return self.client.info("replication")
        return {}

    def is_primary(self):
        return self.fetch_replication_info().get("role") == "master"

    def is_replica_of(self, primary):
        info = self.fetch_replication_info()
        link = (info.get("master_port"), info.get("master_link_status"))
        return link == (primary.proxy.port, "up")

    def follow(self, primary):
        self.client.replicaof("127.0.0.1", primary.proxy.port)

    def set_suspended(self, is_suspended):
        self.process.send_signal(signal.SIGSTOP if is_suspended else signal.SIGCONT)
        self.is_suspended = is_suspended

    def __exit__(self, *_):
        self.kill()
        self.proxy.__exit__()


class Shard:
    """A primary and its replicas."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.primary = nodes[0]

    @property
    def replicas(self):
        return [node for node in self.nodes if node is not self.primary]

    def is_synchronized(self):
        """Return whether every replica acknowledges a write of the primary."""
        count = len(self.replicas)
        if not all(node.is_replica_of(self.primary) for node in self.replicas):
            return False
        info = self.primary.fetch_replication_info()
        replicas = [value for key, value in info.items() if key.startswith("slave")]
        online_count = sum(
            isinstance(item, dict) and item["state"] == "online" for item in replicas
        )
        return online_count == count and self.primary.client.wait(count, 200) == count

    def wait_for_promotion(self):
        self.primary = wait_until(lambda: next(filter(ProxiedNode.is_primary, self.replicas), None))


class ReplicatedRedis(ExitStack):
    """One shard without automatic failover. `url` leads to whichever node `endpoint` targets."""

    def __init__(self, directory, *options, replica_count=1):
        super().__init__()
        self.directory = directory
        self.shards = self._start_shards(options, replica_count)
        self.url = self._start_entry_point()
        wait_until(self.is_healthy, 60)

    def _start_shards(self, options, replica_count):
        nodes = [
            self.enter_context(ProxiedNode(self.directory / f"node-{index}", *options))
            for index in range(1 + replica_count)
        ]
        for node in nodes[1:]:
            node.follow(nodes[0])
        wait_until(Shard(nodes).is_synchronized)
        return [Shard(nodes)]

    def _start_entry_point(self):
        self.endpoint = self.enter_context(RedisProxy(self.shards[0].primary.port))
        return self.endpoint.url

    def get_shard(self, model_name):
        return self.shards[0]

    def is_healthy(self):
        return all(shard.is_synchronized() for shard in self.shards)

    def force_failover(self, shard):
        """Promote a replica although the primary may be alive."""
        shard.replicas[0].client.replicaof("NO", "ONE")
        self.endpoint.target_port = shard.replicas[0].port

    def rejoin_nodes(self, shard):
        """Make the other nodes follow the primary. A Sentinel would do so after 8 seconds."""
        for node in shard.replicas:
            if node.fetch_replication_info().get("master_port") != shard.primary.proxy.port:
                node.follow(shard.primary)


class SentinelRedis(ReplicatedRedis):
    def __init__(self, directory, *options, replica_count=2):
        super().__init__(directory, *options, replica_count=replica_count)

    def _start_entry_point(self):
        config = (
            f"sentinel monitor {SERVICE_NAME} 127.0.0.1 {self.shards[0].primary.proxy.port} 2\n"
            f"sentinel down-after-milliseconds {SERVICE_NAME} {_FAILURE_TIMEOUT_MS}\n"
            f"sentinel failover-timeout {SERVICE_NAME} 2000\n"
        )
        self.sentinels = []
        for index in range(3):
            directory = self.directory / f"sentinel-{index}"
            self.sentinels.append(
                self.enter_context(RedisProcess(directory, "--sentinel", config=config))
            )
            # As during a failover. By default it would take 10 s to see that a node has rejoined.
            self.sentinels[-1].client.execute_command("SENTINEL", "DEBUG", "info-period", 1000)
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://{hosts}/{SERVICE_NAME}"

    def is_healthy(self):
        (shard,) = self.shards
        for sentinel in self.sentinels:
            state = sentinel.client.sentinel_master(SERVICE_NAME)
            summary = (state["port"], state["flags"], state["num-other-sentinels"])
            replicas = sentinel.client.sentinel_slaves(SERVICE_NAME)
            links = [(replica["flags"], replica["master-link-status"]) for replica in replicas]
            expected_links = [("slave", "ok")] * len(shard.replicas)
            if summary != (shard.primary.proxy.port, "master", 2) or links != expected_links:
                return False
        return super().is_healthy()

    def force_failover(self, shard):
        wait_until(lambda: _try_command(self.sentinels[0], "SENTINEL", "FAILOVER", SERVICE_NAME))

    def rejoin_nodes(self, shard):
        """Follow the Sentinels once they agree. A slow machine may have caused another failover."""
        states = [sentinel.client.sentinel_master(SERVICE_NAME) for sentinel in self.sentinels]
        for node in shard.nodes:
            if all(
                (state["port"], state["flags"]) == (node.proxy.port, "master") for state in states
            ):
                shard.primary = node
                super().rejoin_nodes(shard)


class ClusterRedis(ReplicatedRedis):
    SHARD_COUNT = 3

    def _start_shards(self, options, replica_count):
        options += ("--cluster-enabled", "yes", "--cluster-node-timeout", str(_FAILURE_TIMEOUT_MS))
        options += ("--cluster-allow-replica-migration", "no")
        options += ("--cluster-replica-validity-factor", "0")
        shards = [
            Shard(
                [self._start_node(f"{index}-{rank}", options) for rank in range(1 + replica_count)]
            )
            for index in range(self.SHARD_COUNT)
        ]
        self.nodes = [node for shard in shards for node in shard.nodes]
        for index, shard in enumerate(shards):
            start, stop = (REDIS_CLUSTER_HASH_SLOTS * i // len(shards) for i in (index, index + 1))
            shard.primary.client.execute_command("CLUSTER", "ADDSLOTSRANGE", start, stop - 1)
            shard.primary.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            address = ("127.0.0.1", node.proxy.port, node.bus_port)
            self.nodes[0].client.execute_command("CLUSTER", "MEET", *address)
        for shard in shards:
            for node in shard.replicas:
                wait_until(
                    partial(_try_command, node, "CLUSTER", "REPLICATE", shard.primary.node_id)
                )
        return shards

    def _start_node(self, name, options):
        bus_port = find_free_port()
        options += ("--cluster-port", str(bus_port), "--cluster-announce-bus-port", str(bus_port))
        node = self.enter_context(
            ProxiedNode(self.directory / name, *options, announce_option="--cluster-announce-port")
        )
        node.bus_port = bus_port
        node.node_id = node.client.execute_command("CLUSTER", "MYID")
        return node

    def _start_entry_point(self):
        return self.nodes[0].proxy.url

    def get_shard(self, model_name):
        slot = key_slot(model_name.encode())
        ranges = self.nodes[0].client.execute_command("CLUSTER", "SLOTS")
        (port,) = (owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(
            shard for shard in self.shards if any(node.proxy.port == port for node in shard.nodes)
        )

    def is_healthy(self):
        expected_roles = sorted(
            (node.node_id, node is shard.primary) for shard in self.shards for node in shard.nodes
        )
        for node in self.nodes:
            text = node.client.execute_command("CLUSTER", "NODES")
            roles = sorted((line.split()[0], b"master" in line) for line in text.splitlines())
            is_ok = b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO")
            if b"fail" in text or roles != expected_roles or not is_ok:
                return False
        return super().is_healthy()

    def force_failover(self, shard):
        shard.replicas[0].client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")

    def rejoin_nodes(self, shard):
        """They do so by themselves. A slow machine may have caused another failover."""
        for other_shard in self.shards:
            primaries = [node for node in other_shard.nodes if node.is_primary()]
            if len(primaries) == 1:
                (other_shard.primary,) = primaries

    def migrate_model(self, model_name, target_shard, on_progress=lambda: None):
        """Move a model's slot as `redis-cli --cluster reshard` does."""
        slot = key_slot(model_name.encode())
        source, target = self.get_shard(model_name).primary, target_shard.primary
        target.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.node_id)
        source.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.node_id)
        while keys := source.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000)
            on_progress()
        for node in dict.fromkeys([target, source, *(shard.primary for shard in self.shards)]):
            node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target.node_id)


def _try_command(node, *command):
    """Return false if the node is not ready for `command` yet."""
    with suppress(redis.ResponseError):
        return node.client.execute_command(*command)
    return False
