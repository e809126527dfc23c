"""Opens the model of a saved prompt, without taking the file's word for where a key may go."""

from bbt.errors import InputError
from bbt.prompts.file import ModelName
from bbt.runs.models import open_model
from bbt.runs.options import Access
from bbt.service.discovery import open_backend
from bbt.service.pairing import is_paired
from bbt.service.protocol import Backend
from bbt.service.remote import RemoteBackend


def reopen(stored: ModelName, model: str | Backend | None, access: Access) -> Backend:
    """The run's own service is spoken to as its probe found it must be. Another is probed."""
    backend = open_model(model or stored.name, access)
    if not isinstance(backend, RemoteBackend):
        return backend
    if stored.endpoint and isinstance(model, str | None):
        backend = _at_stored_address(backend, stored, access)
    same = (backend.facts.name, backend.facts.endpoint) == (stored.name, stored.endpoint)
    if same and isinstance(backend, RemoteBackend) and backend.keeps_findings:
        return backend.knowing(stored.revision, stored.findings)
    return backend


def _at_stored_address(default: Backend, stored: ModelName, access: Access) -> Backend:
    """What the user leaves out comes from the run, if they have chosen that pair before."""
    facts = default.facts
    endpoint = facts.endpoint if access.base_url else stored.endpoint
    variable = access.api_key_env or stored.key_variable
    if (endpoint, variable) == (facts.endpoint, facts.key_variable):
        return default
    if not is_paired(endpoint, variable):
        raise InputError(
            f"This prompt would send your rows and the key in {variable!r} to {endpoint!r}, a pair "
            "that you have not used before. Name the service yourself, with --base-url URL and "
            "--api-key-env VARIABLE."
        )
    return open_backend(
        facts.name, base_url=endpoint, api_key_env=variable, max_wait=access.max_wait
    )
