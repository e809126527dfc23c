"""Opens the model of a saved prompt, without taking the file's word for where a key may go."""

import logging
import threading
from collections.abc import Callable

from bbt.errors import InputError
from bbt.prompts.file import ModelName
from bbt.runs.models import connect, open_model
from bbt.runs.options import Access, option_of
from bbt.service.budget import Role
from bbt.service.discovery import open_backend
from bbt.service.gateway import run_probe
from bbt.service.ledger import Ledger
from bbt.service.pairing import is_paired
from bbt.service.protocol import Backend, Request
from bbt.service.remote import RemoteBackend, is_other
from bbt.service.throttle import Throttle

log = logging.getLogger(__name__)


def reopen(stored: ModelName, model: str | Backend | None, access: Access, role: Role) -> Backend:
    """The run's own service is spoken to as its probe found it must be. Another is probed."""
    backend = open_model(model or stored.name, access)
    if not isinstance(backend, RemoteBackend):
        return backend
    if stored.endpoint and isinstance(model, str | None):
        backend = _at_stored_address(backend, stored, access, role)
    if not isinstance(backend, RemoteBackend) or backend.facts.name != stored.name:
        return backend
    if backend.facts.endpoint == stored.endpoint and backend.keeps_findings:
        return backend.knowing(stored.revision, stored.findings)
    return backend.recalling(stored.findings)


def _at_stored_address(default: Backend, stored: ModelName, access: Access, role: Role) -> Backend:
    """What the user leaves out comes from the run, if they have chosen that pair before."""
    facts = default.facts
    endpoint = facts.endpoint if access.base_url else stored.endpoint
    variable = access.api_key_env or stored.key_variable
    if (endpoint, variable) == (facts.endpoint, facts.key_variable):
        return default
    if not is_paired(endpoint, variable):
        raise InputError(
            f"This prompt would send your rows and the key in {variable!r} to {endpoint!r}, a pair "
            "that you have not used before. Name the service yourself, with "
            f"{option_of(role, 'base-url')} URL and {option_of(role, 'api-key-env')} VARIABLE."
        )
    return open_backend(
        facts.name, base_url=endpoint, api_key_env=variable, max_wait=access.max_wait
    )


class SavedModel:
    """Opened on first use, and safe to share. It says once if the model is not the run's."""

    def __init__(
        self, role: Role, stored: ModelName | None, model: str | Backend | None, access: Access
    ) -> None:
        self._role: Role = role
        self._stored, self._model, self._access = stored, model, access
        self._lock, self._said = threading.RLock(), set[str]()
        self._backend: Backend | None = None
        self._connected = False

    @property
    def backend(self) -> Backend:
        with self._lock:
            if self._backend is None:
                self._backend = self._open()
            return self._backend

    @property
    def is_unprobed(self) -> bool:
        return isinstance(self.backend, RemoteBackend) and self.backend.facts.findings is None

    def ready(self, sample: Callable[[], Request], ledger: Ledger, throttle: Throttle) -> Backend:
        with self._lock:
            if not self._connected:
                connect(backend := self.backend)
                if isinstance(backend, RemoteBackend) and self.is_unprobed:
                    facts = run_probe(backend, sample(), ledger, self._role, throttle)
                    self._backend = backend.knowing(facts.revision, facts.findings)
                self._connected = True
            return self.backend

    def compare(self, served: set[tuple[str, str]]) -> None:
        """With the models and fingerprints that a service says have answered."""
        then = self._stored
        if not (then and served and self.backend.facts.name == then.name):
            return
        for model, fingerprint in served:
            if is_other(model, then.revision):
                self._say(
                    f"The model behind {then.name} has changed since the run, from "
                    f"{then.revision} to {model}. Evaluate the prompt again before you rely on it."
                )
            elif fingerprint and then.fingerprints and fingerprint not in then.fingerprints:
                self._say(
                    f"The model behind {then.name} may have changed since the run: the service "
                    "reports a fingerprint that the run never saw."
                )

    def _open(self) -> Backend:
        if not (then := self._stored):
            if not self._model:
                raise InputError("The judge metric needs a model. Name one with --judge.")
            return open_model(self._model, self._access)
        backend = reopen(then, self._model, self._access, self._role)
        now = backend.facts
        # The same name at another address is checked by what it says that it is.
        if now.revision != then.revision and not (now.endpoint and now.name == then.name):
            self._say(
                f"This prompt was tuned on {then.name} at revision {then.revision:.12}, "
                f"but runs on {now.name} at {now.endpoint or now.revision[:12]}."
            )
        return backend

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.warning("%s", notice)
