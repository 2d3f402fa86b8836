"""traitlets 5.7 and later."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import traitlets

# Type checkers want its parameters, which it takes at run time only from 5.10 on.
if TYPE_CHECKING:
    AnyTrait = traitlets.TraitType[Any, Any]
else:
    AnyTrait = traitlets.TraitType
