"""Installs conda-forge packages: conda_install.py PREFIX DOWNLOADS PACKAGE..."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix, downloads, *packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=Path(downloads), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*sys.argv[1:]))
