"""From natural-scale values to unconstrained ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from inference.program.arguments import as_tensor
from inference.program.density import ValuesRun
from inference.program.errors import ModelError
from inference.program.sites import Message, Site
from inference.program.transforms import bijection


class InverseRun(ValuesRun):
    """Replaces `pieces` by the unconstrained form of `given` values, or of prior draws."""

    validate = False
    pieces: dict[str, Tensor]
    given: Mapping[str, Any] = {}
    from_prior = False

    def discrete(self, msg: Message, site: Site) -> Tensor:
        return msg["fn"].sample() if self.from_prior else site.value

    def continuous(self, msg: Message, site: Site) -> Tensor:
        fn, name = msg["fn"], site.name
        transform = bijection(fn)
        if name in self.given:
            value = self._given_value(site)
            piece = transform.inv(value)
            if not (
                piece.isfinite().all()
                and torch.allclose(transform(piece), value, 1e-4, 1e-6)
                and fn.support.check(value).all()
            ):
                raise ModelError(
                    f"The value given for site {name!r} is not inside its support, {fn.support}. "
                    "Give values on the natural scale, away from the boundary."
                )
            self.pieces[name] = piece
        elif self.from_prior:
            try:
                piece = transform.inv(fn.sample(*msg["args"], **msg["kwargs"]))
            except (NotImplementedError, RuntimeError):
                piece = self.pieces[name]
            self.pieces[name] = torch.where(piece.isfinite(), piece, self.pieces[name])
        return transform(self.pieces[name])

    def _given_value(self, site: Site) -> Tensor:
        value = as_tensor(self.given[site.name], self.dtype, f"the value of {site.name!r}")
        value = torch.as_tensor(value, dtype=self.dtype, device=site.value.device)
        try:
            return value.expand(site.shape)
        except RuntimeError:
            raise ModelError(
                f"The value given for site {site.name!r} has shape {tuple(value.shape)}, but the "
                f"site has shape {site.shape}."
            ) from None
