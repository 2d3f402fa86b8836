"""The features that depend on private names of torch, and the probe that turns one off when a name is gone.

A rank probes each module's `attributes` as that module is imported. A name whose loss is harmless, or is reported
where it is used, is not listed here.
"""

from __future__ import annotations

import functools
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The table describes this release and later ones. The code knows what the older ones lack, and they no longer change.
_FIRST_PROBED_VERSION = (2, 13)


class Unavailable(RuntimeError):
    """A feature is needed, and this torch lacks a name that it depends on."""


@dataclass
class Feature:
    """Something that works only while torch has certain names."""

    consequence: str  # What the user loses without them. It completes "torch has no X, so ...".
    # By module, the dotted paths that exist once it is imported, separated by spaces.
    attributes: dict[str, str]
    # By module or package, the attributes that only instances have. They are looked for in its source, before use.
    instance_attributes: dict[str, str] = field(default_factory=dict)
    is_on: bool = True  # False once `probe` has found an attribute missing.

    def find_problem(self) -> str:
        """Check all names of the modules that are loaded. Returns a sentence if any is missing, and otherwise ""."""
        missing = [name for module in self.attributes for name in _missing_attributes(self, module)]
        for module, names in self.instance_attributes.items():
            missing += _missing_from_source(module, names) if _can_probe(module) else ()
        return _describe(missing, [self])

    def require(self) -> None:
        if problem := self.find_problem():
            raise Unavailable(problem)


_GROUP_TABLES = (
    "distributed_c10d._world.pg_map distributed_c10d._world.pg_names distributed_c10d._world.pg_group_ranks "
    "distributed_c10d._world.group_count ProcessGroup._get_backend ProcessGroup._device_types "
    "ProcessGroupGloo._get_sequence_number_for_group "
)
GROUP_TRACKING = Feature(
    "deadlock checks are off, and kept ranks end when a cell fails or is stopped",
    {"torch.distributed": _GROUP_TABLES},
)
GROUP_CREATION = Feature(
    "a rank that waits in a collective cannot be interrupted, freeing a DDP model may hang, and GPU groups take no "
    "CPU tensors",
    {"torch.distributed": "distributed_c10d._new_process_group_helper"},
)
GROUP_REPAIR = Feature(
    "kept ranks end when their process groups need repair",
    {
        "torch.distributed": "distributed_c10d._new_process_group_helper distributed_c10d._update_default_pg "
        "distributed_c10d._unregister_all_process_groups distributed_c10d._world.pg_backend_config "
        "distributed_c10d._world.pg_to_tag distributed_c10d._world.tags_to_pg "
        "distributed_c10d._world.pg_coalesce_state ProcessGroupGloo.Options._timeout"
    },
)
TIMEOUT_CHANGES = Feature(
    "a collective may time out while another rank is at a prompt",
    {"torch.distributed": _GROUP_TABLES + "distributed_c10d._set_pg_timeout ProcessGroupGloo.Options._timeout"},
)
WEIGHT_CHECKS = Feature(
    "checks of weights are off",
    {"torch.distributed": _GROUP_TABLES, "torch": "Tensor._version"},
)
DATA_CHECKS = Feature(
    "repeated data is not checked for",
    {
        "torch": "utils.data.dataloader._BaseDataLoaderIter._next_index",
        "torch._dynamo": "eval_frame.skip_code",
        "torch.distributed.fsdp": "FSDPModule._get_fsdp_state",
    },
)
NATIVE_WAITS = Feature(
    "profiles and checks may take waiting inside DDP for computing",
    {
        "torch": "autograd._engine_run_backward nn.parallel.DistributedDataParallel._pre_forward "
        "nn.parallel.DistributedDataParallel._distributed_broadcast_coalesced "
        "distributed.utils._verify_param_shape_across_processes distributed.utils._sync_params_and_buffers "
        "distributed.utils._sync_module_states"
    },
)
GPU_PROFILES = Feature("profiles have no GPU times", {"torch": "autograd._profiler_enabled"})
DDP_RESET = Feature(
    "kept ranks cannot reset a DDP model after half a step",
    {
        "torch.nn.parallel.distributed": "DistributedDataParallel._get_ddp_logging_data "
        "DistributedDataParallel._remove_autograd_hooks DistributedDataParallel._build_params_for_reducer "
        "DistributedDataParallel._ddp_init_helper DistributedDataParallel._build_debug_param_to_name_mapping "
        "dist.Reducer._set_static_graph dist.Logger._set_static_graph"
    },
    {"torch.nn.parallel.distributed": "_has_rebuilt_buckets _static_graph_delay_allreduce_enqueued"},
)
DDP_BUCKETS = Feature(
    "a DDP model that is resumed on three ranks or more may differ in its last bits",
    {"torch.nn.parallel.distributed": "dist.Reducer._rebuild_buckets"},
)
FSDP2_RESET = Feature(
    "kept ranks cannot reset an FSDP2 model after half a step",
    {"torch.distributed.fsdp": "FSDPModule._get_fsdp_state"},
    {
        "torch.distributed.fsdp": "_is_root _fsdp_param_groups _state_ctx _comm_ctx _training_state _to_sharded "
        "_modules_to_run_forward _all_gather_result _partial_reduce_output _post_forward_indices _unsharded_param "
        "unsharded_accumulated_grad"
    },
)
FORWARD_COUNT = Feature(
    "kept ranks drop their gradients after every error or stop in the middle of an iteration",
    {"torch": "autograd._get_sequence_nr"},
)
WRITE_COUNT = Feature(
    "kept ranks are not sent a model that is reloaded with the weights that the notebook has already (use --in)",
    {"torch": "Tensor._version"},
)
SHARDED_TENSORS = Feature(
    "sharded tensors cannot be returned, or put in or taken from a checkpoint",
    {
        "torch": "_tensor._rebuild_from_type_v2 _utils._rebuild_parameter_with_state "
        "optim.adam._single_tensor_adam optim.adam._multi_tensor_adam optim.adam._fused_adam",
        "torch.distributed.device_mesh": "DeviceMesh._get_root_mesh",
        "torch.distributed.tensor": "Shard._split_tensor placement_types._StridedShard",
    },
    {"torch.nn.modules.module": "_parameters _modules"},
)
FRAGMENT_DETECTION = Feature(
    "jobs that use FSDP1 or DeepSpeed cannot return tensors or save checkpoints",
    {"torch": "Tensor._base UntypedStorage._cdata _C._has_storage"},
    {
        "torch.distributed.fsdp": "_handle _local_shard _is_flat_param _fsdp_flattened",
        "torch.nn.modules.module": "_parameters",
    },
)
COMPILED_CODE = Feature(
    "code under torch.compile may not be sent, and a compiled model may come back in its wrapper",
    {"torch": "_TorchCompileWrapper _TorchCompileInductorWrapper", "torch._dynamo": "eval_frame.OptimizedModule"},
)
TENSOR_SHAPES = Feature("errors do not list the shapes of tensors", {"torch": "_C.DisableTorchFunction"})
NOTEBOOK_STATE = Feature(
    "torch's print options do not follow from the notebook, and a default device or a tensor's hooks that stay "
    "behind draw no notice",
    {"torch": "_tensor_str.PRINT_OPTS _GLOBAL_DEVICE_CONTEXT Tensor._backward_hooks"},
)
ALL = [value for value in list(globals().values()) if isinstance(value, Feature)]
PROBED_MODULES = list(dict.fromkeys(module for feature in ALL for module in feature.attributes))


def torch_version() -> tuple[int, ...]:
    """The major and minor version of the torch that is loaded, or is being loaded."""
    return _parse_version(sys.modules["torch.version"].__version__)


@functools.cache
def _parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def probe(module: str) -> str:
    """Turn off the features that need an attribute which this module lacks. Returns a sentence about them, or ""."""
    missing, turned_off = [], []
    for feature in ALL:
        if names := _missing_attributes(feature, module):
            feature.is_on = False
            missing += names
            turned_off.append(feature)
    return _describe(missing, turned_off)


def _describe(missing: list[str], features: list[Feature]) -> str:
    if not missing:
        return ""
    names = ", ".join(dict.fromkeys(missing))
    consequences = "; and ".join(feature.consequence for feature in features)
    version = sys.modules["torch.version"].__version__
    return f"torch {version} is not as spark_torch_magic expects (it has no {names}), so {consequences}."


def _can_probe(module: str) -> bool:
    return module in sys.modules and "torch.version" in sys.modules and torch_version() >= _FIRST_PROBED_VERSION


def _missing_attributes(feature: Feature, module: str) -> list[str]:
    paths = feature.attributes.get(module, "").split()
    return [name for path in paths if (name := _first_missing(module, path))] if paths and _can_probe(module) else []


def _first_missing(module: str, path: str) -> str:
    """Follow a dotted path from a module. Returns its full name up to the first part that is missing, or ""."""
    owner: Any = sys.modules[module]
    name = module
    for part in path.split("."):
        name += f".{part}"
        try:
            owner = sys.modules.get(name) or getattr(owner, part)  # torch deletes some submodules from their parents.
        except AttributeError:
            return name
    return ""


@functools.cache
def _missing_from_source(module: str, names: str) -> list[str]:
    file = Path(sys.modules[module].__file__ or "")
    files = file.parent.rglob("*.py") if file.name == "__init__.py" else [file] * (file.suffix == ".py")
    source = b"".join(each.read_bytes() for each in files)
    if not source:  # This torch is installed without it.
        return []
    return [name for name in names.split() if not re.search(rf'{name}\b(?<=[."]{name})'.encode(), source)]
