"""The command that installs an optional part of bbt."""

import json
import shlex
from importlib.metadata import distribution
from importlib.util import find_spec
from urllib.parse import urlsplit

from bbt.errors import InputError


def require(extra: str, user: str, *modules: str) -> None:
    """`user` is what needs these modules, in words."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(f"{user} needs {' and '.join(missing)}. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """From where this copy came, since a package index may have another project of this name."""
    from urllib.request import url2pathname

    origin = json.loads(distribution("bbt").read_text("direct_url.json") or "{}")
    source = origin.get("url", "")
    if control := origin.get("vcs_info"):
        revision = control.get("requested_revision")
        # After a name, pip takes a repository's URL only if it has a host.
        source = f"{control['vcs']}+{source.replace('file:///', 'file://localhost/')}"
        source += f"@{revision}" * bool(revision)
    if "dir_info" in origin:
        folder, editable = url2pathname(urlsplit(source).path), origin["dir_info"].get("editable")
        return f"pip install {'-e ' * bool(editable)}{shlex.quote(f'{folder}[{extra}]')}"
    return f"pip install {shlex.quote(f'bbt[{extra}]' + f' @ {source}' * bool(source))}"
