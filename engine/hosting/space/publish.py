"""Looks a Space up on the Hub, and publishes it."""

import contextlib
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceHardware, Volume, errors, get_token
from huggingface_hub.utils import validate_repo_id

from tokenpace.engine.core.errors import InputError, TokenpaceError, brief
from tokenpace.engine.core.files import read_text
from tokenpace.engine.hosting.space.hardware import BASIC, Hardware
from tokenpace.engine.hosting.space.program import Files
from tokenpace.engine.models.hub import hub_httpx

BUCKET_PATH = "/data"
_OUR_FOLDERS = ("tokenpace/", "supplied/")


@dataclass(frozen=True)
class Existing:
    """A Space as it is on the Hub."""

    hardware: Hardware
    private: bool
    files: list[str]
    volumes: list[Volume]
    config: dict[str, Any]
    paused: bool


@dataclass(frozen=True)
class Space:
    """The settings that a Space is to have."""

    name: str
    hardware: Hardware
    private: bool
    bucket: str | None
    sleep_after_s: int | None


def check_name(name: str, kind: str) -> None:
    with contextlib.suppress(errors.HFValidationError):
        validate_repo_id(name)
        if "/" in name and name.isascii():
            return
    raise InputError(f"{name[:100]!r} is not a {kind}'s name. Write OWNER/NAME, in letters, digits, - _ and dots.")


def look_up(name: str, overwrite: bool) -> Existing | None:
    if not get_token():
        raise InputError("Publishing needs a token that can write. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    with _explained(f"look up {name}"):
        api.whoami()  # checks the token: with a bad one, a private Space would seem not to exist
        try:
            info = api.space_info(name)
        except errors.RepositoryNotFoundError:
            return None
        if not overwrite:
            raise InputError(f"The Space {name} exists. Choose another name, or add --overwrite to replace its app.")
        runtime, files = api.get_space_runtime(name), [file.rfilename for file in info.siblings or []]
        config = _read_config(api, name) if "config.toml" in files else {}
    hardware = Hardware(runtime.requested_hardware or runtime.hardware or BASIC)
    return Existing(hardware, bool(info.private), files, runtime.volumes or [], config, runtime.stage == "PAUSED")


def _read_config(api: HfApi, name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        text = read_text(Path(api.hf_hub_download(name, "config.toml", repo_type="space", cache_dir=folder)))
    with contextlib.suppress(tomllib.TOMLDecodeError, RecursionError):
        config = tomllib.loads(text)
        if all(isinstance(table, dict) for table in config.values()):
            targets = config.get("serve", {}).get("targets", [])
            if isinstance(targets, list) and all(isinstance(target, str) for target in targets):
                return config
    raise InputError(f"The config.toml of {name} cannot be read, so its settings would be lost. Repair or delete it.")


def publish(space: Space, files: Files, existing: Existing | None) -> str:
    """Returns the Space's address. Paid hardware is asked for last, so that a failed upload starts no bill."""
    api, name = HfApi(), space.name
    if space.bucket:
        with _explained(f"make the bucket {space.bucket}"):
            api.create_bucket(space.bucket, private=True, exist_ok=True)
            if not api.bucket_info(space.bucket).private:
                raise InputError(f"The bucket {space.bucket} is public, and would hold visitors' chats. Name another.")
    hardware = existing.hardware if existing else Hardware(BASIC) if space.hardware.billed else space.hardware
    if not existing:
        with _explained(f"create {name}"):
            flavor = SpaceHardware(hardware.name)
            api.create_repo(name, repo_type="space", space_sdk="gradio", private=space.private, space_hardware=flavor)
    with _explained(f"finish {name}", "The Space exists: run this again with --overwrite."):
        if existing and space.private and not existing.private:  # before the upload, so that no new file is ever public
            api.update_repo_settings(name, repo_type="space", private=True)
        # Without a pause, the old server would still write to the bucket's database while the new one starts.
        pauses = existing and not existing.paused and any(each.mount_path == BUCKET_PATH for each in existing.volumes)
        stale = [path for path in (existing.files if existing else ()) if path.startswith(_OUR_FOLDERS)]
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path) for path in stale if path not in files),
            *(CommitOperationAdd(path, file) for path, file in files.items()),
        ]
        if pauses:
            api.pause_space(name)
        try:
            api.create_commit(name, changes, repo_type="space", commit_message="Publish Tokenpace")
        finally:
            if pauses:
                api.restart_space(name)
        if space.bucket:
            others = [volume for volume in (existing.volumes if existing else ()) if volume.mount_path != BUCKET_PATH]
            api.set_space_volumes(name, [*others, Volume(type="bucket", source=space.bucket, mount_path=BUCKET_PATH)])
        if space.hardware != hardware:
            api.request_space_hardware(name, SpaceHardware(space.hardware.name), sleep_time=space.sleep_after_s)
        elif space.sleep_after_s:
            api.set_space_sleep_time(name, space.sleep_after_s)
    return f"{api.endpoint}/spaces/{name}"


@contextlib.contextmanager
def _explained(step: str, then: str = "") -> Iterator[None]:
    try:
        yield
    except TokenpaceError:
        raise
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        way_out = {
            401: "Run `hf auth login` with a token that can write.",
            402: "Check the account's plan and billing.",
            403: "Check that the token can write there, and the account's plan and storage.",
        }.get(status, "")
        said = " ".join((error.server_message or "no reason given").split()).rstrip(".")[:400]
        message = f"The Hub refused to {step} (HTTP {status}: {said}). {way_out} {then}"
        raise TokenpaceError(" ".join(message.split())) from None
    except (hub_httpx().HTTPError, OSError, RuntimeError, ValueError) as error:
        raise TokenpaceError(f"Could not {step} ({brief(error)}). {then or 'Check the network.'}") from None
