"""Variants of an image that is in an OCI archive."""

import hashlib
import io
import json
import tarfile
from pathlib import Path
from typing import Any

LAYER = "application/vnd.oci.image.layer.v1.tar"


class Layout:
    """The archive, unpacked into a folder. Its variants share its layers."""

    def __init__(self, archive: Path, folder: Path) -> None:
        with tarfile.open(archive) as packed:
            packed.extractall(folder)
        self.folder = folder
        (self.original,) = json.loads((folder / "index.json").read_text())["manifests"]
        self.variants: list[Any] = []

    def read(self, descriptor: Any) -> Any:
        return json.loads((self.folder / "blobs" / descriptor["digest"].replace(":", "/")).read_text())

    def write(self, kind: str, content: bytes) -> dict[str, Any]:
        digest = hashlib.sha256(content).hexdigest()
        (self.folder / "blobs/sha256" / digest).write_bytes(content)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}

    def add(self, name: str, programs: dict[str, Path] | None = None, **settings: Any) -> None:
        """With other programs in /usr/local/bin, or other settings, such as `Entrypoint`."""
        manifest = self.read(self.original)
        config = self.read(manifest["config"])
        config["config"] |= settings
        if programs:
            with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", dereference=True) as layer:
                for program, path in programs.items():
                    layer.add(path, f"usr/local/bin/{program}")
            manifest["layers"].append(self.write(LAYER, content.getvalue()))
            config["rootfs"]["diff_ids"].append(manifest["layers"][-1]["digest"])
            config.pop("history", None)
        manifest["config"] = self.write(manifest["config"]["mediaType"], json.dumps(config).encode())
        descriptor = self.write(self.original["mediaType"], json.dumps(manifest).encode())
        self.variants.append(descriptor | {"annotations": {"io.containerd.image.name": name}})
        (self.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": self.variants}))
