"""The private parts of `DistributedDataParallel`."""

from __future__ import annotations

from typing import Any


def communication_hooks(model: Any) -> list[tuple[Any, Any]]:
    """Each hook from `register_comm_hook`, with its state. torch omits built-in hooks, and torch 2.2 records none."""
    return list(vars(model).get("_comm_hooks", ()))


def renew_reducer(model: Any) -> bool:
    """Give a model a new reducer. Returns whether a communication hook was lost, because torch had not recorded it.

    After a plain reset of the old reducer, ranks could disagree on when to rebuild their buckets.
    """
    hooks, model._comm_hooks = communication_hooks(model), []
    has_lost_hook = not hooks and bool(model._get_ddp_logging_data().get("comm_hook"))
    model._remove_autograd_hooks()
    del model.reducer, model.logger  # Its buckets are as large as the model, and there may be no room for two sets.
    parameters, sparse = model._build_params_for_reducer()
    model._ddp_init_helper(parameters, sparse, model._build_debug_param_to_name_mapping(parameters), model.static_graph)
    model._has_rebuilt_buckets, model.require_forward_param_sync = False, True
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    return has_lost_hook


def replay_first_backward(model: Any, order: list[Any]) -> None:
    """Give a model zero gradients in this order of its parameters, so that it lays out its buckets as after a step.

    All ranks must call it. It does nothing for a model whose buckets will not change, or whose hook would see it.
    """
    import torch

    if model._has_rebuilt_buckets or model.static_graph or model.find_unused_parameters or communication_hooks(model):
        return
    if model.reducer._rebuild_buckets():  # It has had its first backward pass already.
        model._has_rebuilt_buckets = True
        return
    gradients = [each.grad for each in order]
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    for parameter in order:
        parameter.grad = None
        torch.autograd.backward([parameter], [torch.zeros_like(parameter)])
    for parameter, gradient in zip(order, gradients, strict=True):
        parameter.grad = gradient
