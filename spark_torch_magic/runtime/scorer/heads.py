"""Turns a model's output into a classifier's or a regressor's, in the doubles that Spark ML's evaluators take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..protocol.frame_spec import DataError
from ..protocol.scoring_plan import Head

_LOOKS_LIKE_PROBABILITIES = (
    "The model's outputs look like probabilities, and are taken for logits, which makes {} wrong. If the model ends in "
    'a {}, pass scores="probabilities".'
)
_SLACK = 0.02  # For 16-bit floats.


def apply(head: Head, output: Any, notices: set[str]) -> Any:
    """Return a regressor's numbers, or a classifier's `prediction`, `probability` and `raw` scores."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if not isinstance(output, torch.Tensor) and not hasattr(output, "__array_interface__"):
        raise DataError(
            f"For this task the model must return a tensor, or a dict with `logits`, and it gave a "
            f"{type(output).__name__}. Wrap it in a function that picks the tensor."
        )
    output = torch.as_tensor(output)
    if head == "logits" and not output.is_floating_point():
        raise DataError(
            f"A classifier must give scores, not the class, and its output is {output.dtype}. Return the logits, or "
            "leave `task` out to get the output as it is."
        )
    scores = output.detach().cpu().double()
    if not scores.ndim:
        return scores  # Refused, or tried again, like any output that has no rows.
    scores = scores.unsqueeze(1) if scores.ndim == 1 else scores
    if scores.ndim > 2 or (head == "regression" and scores.shape[1] != 1):
        wanted = "one number" if head == "regression" else "one score for each class"
        raise DataError(
            f"The model must give {wanted} in each row, and its output has the shape {tuple(scores.shape)}."
        )
    if head == "regression":
        return scores[:, 0]
    are_shares = bool(((scores >= 0) & (scores <= 1) | scores.isnan()).all())
    sum_to_one = are_shares and not bool(((scores.sum(1) - 1).abs() > _SLACK).any())
    if head == "probabilities":
        if not (are_shares if scores.shape[1] == 1 else sum_to_one):
            raise DataError('The model\'s outputs are no probabilities. If they are logits, pass scores="logits".')
        scores = (torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores).log()
    elif scores.shape[1] == 1:
        if are_shares and len(scores) > 1:
            notices.add(_LOOKS_LIKE_PROBABILITIES.format("`prediction` and `probability`", "sigmoid"))
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    elif sum_to_one and len(scores) > 1:
        notices.add(_LOOKS_LIKE_PROBABILITIES.format("`probability`", "softmax"))
    # The binary evaluator ranks rows by the second raw score alone, so that has to be the margin, as it is in Spark.
    raw = scores - scores.flip(1) if scores.shape[1] == 2 else scores
    prediction = torch.where(scores.isnan().any(1), torch.nan, scores.argmax(1).double())
    return {"prediction": prediction, "probability": scores.softmax(1), "raw": raw}
