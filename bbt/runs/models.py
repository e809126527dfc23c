"""The models of a run: opening, pricing and probing them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import get_args

from bbt.errors import InputError
from bbt.prompts.ensemble import Answerer
from bbt.runs.options import Access, Options
from bbt.service.budget import Caps, Price, Role
from bbt.service.discovery import open_backend
from bbt.service.gateway import run_probe
from bbt.service.ledger import Ledger
from bbt.service.pairing import origin, pair
from bbt.service.protocol import Backend, Capability, Facts, Request
from bbt.service.remote import RemoteBackend
from bbt.service.throttle import Throttle

_REACHED_BY = ("base_url", "api_key_env", "price")


@dataclass(frozen=True)
class Models:
    """`proposer` is None unless another model than the task's writes the candidates."""

    model: Backend
    proposer: Backend | None = None
    judge: Backend | None = None

    @property
    def by_role(self) -> dict[Role, Backend]:
        return {role: backend for role in get_args(Role) if (backend := getattr(self, role))}

    @property
    def facts(self) -> dict[Role, Facts]:
        return {role: backend.facts for role, backend in self.by_role.items()}

    @property
    def remote(self) -> dict[Role, RemoteBackend]:
        return {role: b for role, b in self.by_role.items() if isinstance(b, RemoteBackend)}

    @property
    def writer(self) -> Role | None:
        role: Role = "proposer" if self.proposer else "model"
        return role if Capability.GENERATION in self.by_role[role].facts.capabilities else None

    def priced(self, access: Access) -> Caps:
        """No caps, and the prices that are given or listed."""
        given, remote = access.given_prices(), self.remote
        # Beside a service, a model in this process adds nothing to the bill.
        local = Price.flat(0, 0) if remote else None
        return Caps(
            prices={
                role: given.get(role) or (remote[role].price() if role in remote else local)
                for role in self.by_role
            }
        )

    def probed(
        self, samples: Mapping[Role, Request], ledger: Ledger, throttle: Throttle
    ) -> "Models":
        # The task's model goes last: the others are cheaper to find broken.
        found = {
            role: run_probe(backend, samples.get(role), ledger, role, throttle)
            for role, backend in reversed(self.remote.items())
        }
        return self.knowing(found)

    def knowing(self, found: Mapping[Role, Facts]) -> "Models":
        known = {
            str(role): backend.knowing(facts.revision, facts.findings)
            for role, backend in self.remote.items()
            if (facts := found.get(role))
        }
        return replace(self, **known)


def connect(*backends: Backend) -> None:
    """Check the keys, and remember that this user chose to send them there."""
    for backend in backends:
        if isinstance(backend, RemoteBackend):
            backend.check()
            pair(backend.facts.endpoint, backend.facts.key_variable)


def check_answers(facts: Facts, answerer: Answerer) -> None:
    """Refuse a model that cannot give this prompt's kind of answer."""
    for prompt in answerer.members:
        ways = {Capability.GENERATION, *[Capability.MASK_FILLING] * (not prompt.reasoning)}
        if (prompt.writes or prompt.reasoning) and ways.isdisjoint(facts.capabilities):
            raise InputError(f"This needs a model that writes text, and {facts.name} cannot.")
        # A shorter list would shift every score of a readout, with no sign of it.
        readout = None if prompt.writes else prompt.verbalizer.readout
        if readout and readout.top > facts.top_tokens:
            raise InputError(
                f"This prompt reads the {readout.top} likeliest tokens, and {facts.name} lists "
                f"{facts.top_tokens or 'none'}. Use the model of its run."
            )


def open_model(model: str | Backend, access: Access) -> Backend:
    if not isinstance(model, str):
        return model
    return open_backend(
        model,
        **access.model_dump(include={"base_url", "api_key_env", "device", "dtype", "max_wait"}),
    )


def open_models(given: Mapping[Role, str | Backend | None], options: Options) -> Models:
    model, proposer, judge = (given.get(role) for role in get_args(Role))
    assert model
    opened = open_model(model, options)
    reach = options.model_dump(include={"device", "dtype", "max_wait"})

    def beside(role: Role, other: str | Backend | None) -> Backend | None:
        """Looked for at the model's address, and with its key, unless told otherwise."""
        url, variable, price = (getattr(options, f"{role}_{name}") for name in _REACHED_BY)
        if other is None and (url or variable or price):
            raise InputError(f"The --{role}-... options need --{role} MODEL.")
        if not isinstance(other, str):
            return other
        if other == model and not url and not variable:
            return opened
        at = opened.facts.endpoint
        here = bool(at) and origin(url or at) == origin(at)
        variable = variable or (opened.facts.key_variable if here else None)
        return open_backend(other, base_url=url, api_key_env=variable, beside=at or None, **reach)

    writer = beside("proposer", proposer)
    if writer is opened and isinstance(proposer, str):
        writer = None
    if writer and Capability.GENERATION not in writer.facts.capabilities:
        raise InputError(f"{writer.facts.name} cannot write text, so it cannot be the proposer.")
    return Models(opened, writer, beside("judge", judge))
