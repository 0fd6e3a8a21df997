"""Saving. Data files get new names, and replacing the manifest is the one moment of change."""

import errno
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import save_file

from ... import files
from ...parallel import rank, world_size
from ...parallel.agreement import together
from .layout import DATA_FILE, FORMAT, LATEST, MANIFEST, Item, digest, fingerprint, folder_of

# A file holds one tensor, or several up to this many elements. It bounds the memory of a save.
_FILE_ELEMENTS = 1 << 21


def save(
    directory: files.PathLike, tag: Any, items: Mapping[str, Item], facts: Mapping[str, Any]
) -> Path:
    """Write `items` and the JSON `facts` under `tag`. All ranks call this together."""

    def prepare() -> list[str]:
        try:
            json.dumps(facts)
        except (TypeError, ValueError) as error:
            raise TypeError(f"client_state must be a JSON value: {error}") from None
        folder = folder_of(directory, tag)
        folder.mkdir(parents=True, exist_ok=True)
        return [folder.name, secrets.token_hex(8)]

    names, tokens = zip(*together(prepare))
    if len(set(names)) > 1:
        raise ValueError(f"ranks save under different tags: {sorted(set(names))}")
    folder, prefix = Path(directory, names[0]), f"{tokens[0]}-rank{rank()}-"
    try:
        reports = together(lambda: _write_data(folder, prefix, items))
        together(lambda: _commit(folder, reports, facts) if rank() == 0 else None)
    except Exception:
        with suppress(OSError):
            manifest = folder / MANIFEST
            if not manifest.exists() or tokens[0].encode() not in manifest.read_bytes():
                _remove(folder, lambda name: name.startswith(prefix))
                folder.rmdir()
        raise
    return folder


def delete(directory: files.PathLike, tag: Any) -> None:
    """Remove a checkpoint's own files, and its folder unless something else lies there."""
    folder = folder_of(directory, tag)
    if folder.is_dir():
        (folder / MANIFEST).unlink(missing_ok=True)
        _remove(folder, lambda name: True)
        with suppress(OSError):
            folder.rmdir()


def _write_data(folder: Path, prefix: str, items: Mapping[str, Item]) -> dict[str, Any]:
    report: dict[str, Any] = {"files": {}, "tensors": {}}
    for number, keys in enumerate(_by_file(items)):
        path = folder / f"{prefix}{number}.safetensors"
        try:
            save_file({key: items[key].values() for key in keys}, path)
        except SafetensorError as error:
            code = errno.ENOSPC if "space" in str(error) else errno.EIO
            raise OSError(code, f"cannot write in {str(folder)!r}: {error}") from None
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
        report["files"][path.name] = fingerprint(path)
        for key in keys:
            item = items[key]
            part = {"rank": rank(), "file": path.name, "start": item.start}
            parts = [{**part, "shape": list(item.tensor.shape)}]
            report["tensors"][key] = {
                "dtype": item.dtype,
                "shape": item.whole_shape,
                "parts": parts,
            }
    files.sync_directory(folder)
    return report


def _by_file(items: Mapping[str, Item]) -> Iterator[list[str]]:
    keys: list[str] = []
    filled = 0
    for key, item in items.items():
        if item.own or rank() == (item.layout.replicas[0] if item.layout else 0):
            size = math.prod(item.tensor.shape)
            if keys and filled + size > _FILE_ELEMENTS:
                yield keys
                keys, filled = [], 0
            keys.append(key)
            filled += size
    if keys:
        yield keys


def _commit(folder: Path, reports: list[dict[str, Any]], facts: Mapping[str, Any]) -> None:
    data_files = {name: about for report in reports for name, about in report["files"].items()}
    if missing := [name for name in data_files if not (folder / name).is_file()]:
        raise OSError(
            f"rank 0 cannot see {missing[0]}; {str(folder)!r} must be shared by all ranks"
        )
    tensors: dict[str, Any] = {}
    for report in reports:
        for key, about in report["tensors"].items():
            tensors.setdefault(key, {**about, "parts": []})["parts"] += about["parts"]
    body = {"format": FORMAT, "world_size": world_size(), **facts}
    manifest = json.loads(json.dumps({**body, "files": data_files, "tensors": tensors}))
    files.write_text(folder / MANIFEST, json.dumps({**manifest, "sha256": digest(manifest)}))
    files.write_text(folder.parent / LATEST, folder.name)
    files.sync_directory(folder.resolve().parent.parent)
    _remove(folder, lambda name: name not in data_files)


def _remove(folder: Path, unwanted: Any) -> None:
    for path in folder.iterdir():
        if DATA_FILE.fullmatch(path.name) and unwanted(path.name):
            path.unlink(missing_ok=True)
