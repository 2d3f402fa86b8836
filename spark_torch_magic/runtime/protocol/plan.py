"""The plan for a gang: its nodes, ranks, devices and backend."""

from __future__ import annotations

from dataclasses import dataclass, replace

# Plain nccl would reject tensors on the CPU.
GPU_BACKEND = "cpu:gloo,cuda:nccl"


@dataclass(frozen=True)
class Plan:
    """How many ranks run on how many nodes, on which devices and over which backend."""

    on_spark: bool
    nodes: int
    ranks_per_node: int
    gpus_per_node: tuple[int, ...]  # Empty for a CPU job.
    backend: str
    # If all nodes are on one machine, the GPUs to hand out to them in order. A GPU that is listed twice is shared.
    gpus: tuple[str, ...] = ()
    framework: str = "torch"
    restarts: int = 0
    gpu_resource: str = "gpu"
    launcher: str = "builtin"
    is_barrier: bool = True  # Spark refuses barrier stages under dynamic allocation.
    shares_files: bool = False  # Every node is on the kernel's machine.
    memory_limit: str = ""  # Spark's limit on the address space of its Python workers, which ranks inherit.
    least_nodes: int = 0  # How few nodes will do, if Spark's room decides their number.

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def shares_gpus(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    @property
    def smallest(self) -> Plan:
        return self.within(0)

    def within(self, slots: int | None) -> Plan:
        """Return this plan cut down to that many nodes, as far as `least_nodes` allows."""
        if slots is None or not self.least_nodes:
            return self
        nodes = max(self.least_nodes, min(slots, self.nodes))
        shares = self.gpus_per_node[:nodes]
        return replace(self, nodes=nodes, gpus_per_node=shares, gpus=self.gpus[: sum(shares)])

    def ranks_of(self, node: int) -> range:
        return range(node * self.ranks_per_node, (node + 1) * self.ranks_per_node)

    def gpus_of(self, node: int) -> tuple[str, ...]:
        start = sum(self.gpus_per_node[:node])
        return self.gpus[start : start + self.gpus_per_node[node]] if self.gpus else ()
