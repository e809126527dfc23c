"""The models of a run: opening, pricing and probing them."""

from dataclasses import dataclass, replace

from bbt.errors import InputError
from bbt.runs.options import Access, Options
from bbt.service.budget import Caps, Price, Role
from bbt.service.discovery import open_backend
from bbt.service.gateway import run_probe
from bbt.service.ledger import Ledger
from bbt.service.pairing import origin, pair
from bbt.service.protocol import Backend, Capability, Facts, ScoreRequest
from bbt.service.remote import RemoteBackend
from bbt.service.throttle import Throttle


@dataclass(frozen=True)
class Models:
    """`proposer` is None unless another model than the task's writes the candidates."""

    model: Backend
    proposer: Backend | None = None

    @property
    def by_role(self) -> dict[Role, Backend]:
        named: dict[Role, Backend | None] = {"model": self.model, "proposer": self.proposer}
        return {role: backend for role, backend in named.items() if backend}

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

    def connect(self) -> None:
        """Check the keys, and remember that this user chose to send them there."""
        for backend in self.remote.values():
            backend.check()
            pair(backend.facts.endpoint, backend.facts.key_variable)

    def probed(self, sample: ScoreRequest, ledger: Ledger, throttle: Throttle) -> "Models":
        # The proposer goes first: it is the cheaper to find broken.
        found = {
            role: run_probe(backend, sample if role == "model" else None, ledger, role, throttle)
            for role, backend in reversed(self.remote.items())
        }
        return self.knowing(found.get("model"), found.get("proposer"))

    def knowing(self, model: Facts | None, proposer: Facts | None) -> "Models":
        found = {"model": model, "proposer": proposer}
        known = {
            str(role): backend.knowing(facts.revision, facts.findings)
            for role, backend in self.remote.items()
            if (facts := found[role])
        }
        return replace(self, **known)


def open_model(model: str | Backend, access: Access) -> Backend:
    if not isinstance(model, str):
        return model
    return open_backend(
        model,
        **access.model_dump(include={"base_url", "api_key_env", "device", "dtype", "max_wait"}),
    )


def open_models(model: str | Backend, proposer: str | Backend | None, options: Options) -> Models:
    """A proposer is looked for at the model's address, and with its key, unless told otherwise."""
    opened = open_model(model, options)
    url, variable, facts = options.proposer_base_url, options.proposer_api_key_env, opened.facts
    if proposer is None:
        if url or variable or options.proposer_price:
            raise InputError("The --proposer-... options need --proposer MODEL.")
        return Models(opened)
    if isinstance(proposer, str):
        if proposer == model and not url and not variable:
            return Models(opened)
        here = bool(facts.endpoint) and origin(url or facts.endpoint) == origin(facts.endpoint)
        proposer = open_backend(
            proposer,
            base_url=url,
            api_key_env=variable or (facts.key_variable if here else None),
            device=options.device,
            dtype=options.dtype,
            max_wait=options.max_wait,
            beside=facts.endpoint or None,
        )
    if Capability.GENERATION not in proposer.facts.capabilities:
        raise InputError(f"{proposer.facts.name} cannot write text, so it cannot be the proposer.")
    return Models(opened, proposer)
