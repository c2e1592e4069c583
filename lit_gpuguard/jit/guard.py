"""Every patch of ``torch.utils.cpp_extension``, and of the libraries that delete things before torch locks."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from lit_gpuguard import upstream
from lit_gpuguard.errors import BuildError
from lit_gpuguard.jit import baton, lock, progress, recovery, toolchain
from lit_gpuguard.rank import slow
from lit_gpuguard.system import log
from lit_gpuguard.system.patching import after_import, around_import, environment, wrap
from lit_gpuguard.system.terminal import say, say_once

BACKENDS = {"gsplat.cuda._backend": "gsplat_cuda", "nerfacc.cuda._backend": "nerfacc_cuda"}
"""Modules whose import deletes a lock or a build folder, and the extension that each builds."""
BUILDERS = {
    "gsplat.geometry.kernels.cuda.build": "gsplat_geometry_cuda",
    "gsplat.scene.kernels.cuda.build": "gsplat_scene_cuda",
    "gsplat.sensors.kernels.cuda.build": "gsplat_sensors_cuda",
    "gsplat.experimental.render.kernels.cuda.build": "experimental_gaussian_render_inference_scene_cuda",
}
"""Modules that do the same later, in a function named ``build_and_load_...``."""
_COMPILER_ERROR = re.compile(r"\berror\b.*:|\bfatal\b.*:|undefined reference|cannot find -l|not found|Killed")
_ARCHITECTURE_VARIABLE = "TORCH_CUDA_ARCH_LIST"
_ARCHITECTURES = os.environ.get(_ARCHITECTURE_VARIABLE, "")
_building = threading.local()


@functools.cache
def install() -> None:
    after_import("torch.utils.cpp_extension", _patch_torch)
    for backend in BACKENDS:
        around_import(backend, _import_backend)
    for builder in BUILDERS:
        after_import(builder, _patch_builder)


@contextlib.contextmanager
def _exclusive(folder: str | Path) -> Iterator[None]:
    """Hold a build folder for this process alone, and clear it of what a killed build has left."""
    folder = Path(folder).resolve()
    with slow.paused(f"building {folder.name}"), lock.holding(folder) as held:
        if held is not None:
            _wait_and_clear(folder, held.killed_builder)
            held.sign()
        yield


def _wait_and_clear(folder: Path, killed_builder: str = "") -> None:
    file_is_lock = hasattr(_torch(), "FileBaton")
    owner = baton.wait_for_unguarded_builder(folder, file_is_lock, last_builder_died=bool(killed_builder))
    is_stale = owner is baton.Owner.DEAD and file_is_lock
    # From torch 2.14 the lock tells nothing of a killed unguarded builder, whose compiler may still run.
    if killed_builder or is_stale or (owner is baton.Owner.DEAD and recovery.is_unfinished(folder)):
        recovery.recover(folder)
    if is_stale:
        (folder / "lock").unlink(missing_ok=True)
        say(f"cleared the stale lock {folder / 'lock'}, left by a killed build")
    elif killed_builder:
        say(f"taking over the build of {folder.name} from {killed_builder}, which was killed")


def _patch_torch(cpp_extension: ModuleType) -> None:
    wrap(cpp_extension, upstream.JIT_COMPILE.name, _jit_compile)
    wrap(cpp_extension, "load_inline", _load_inline)
    wrap(cpp_extension, upstream.RUN_NINJA.name, _run_ninja)
    if file_baton := getattr(cpp_extension, "FileBaton", None):
        wrap(file_baton, "try_acquire", _take_baton)
        wrap(file_baton, "release", _release_baton)


def _jit_compile(compile_and_load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = _arguments(compile_and_load, args, kwargs)
    if not given.get("build_directory"):
        return compile_and_load(*args, **kwargs)  # gsplat tries an old signature first, and reads torch's TypeError
    name, folder = given["name"], Path(given["build_directory"])
    with _exclusive(folder), _retry_builds_again(name), _users_architectures():
        if not (folder / f"{name}.so").exists():
            _check_toolchain(name, given)
        folder.mkdir(parents=True, exist_ok=True)
        outer, _building.folder = getattr(_building, "folder", None), folder.resolve()
        try:
            module = compile_and_load(*args, **kwargs)
        finally:
            _building.folder = outer
    if name.startswith("nvdiffrast_plugin") and isinstance(module, ModuleType):
        sys.modules.setdefault(name, module)  # 0.3.3 imports it by name, which torch 2.14 no longer provides for
    return module


def _load_inline(write_and_load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Lock around all of ``load_inline``, which writes its sources into the build folder before torch locks."""
    given = _arguments(write_and_load, args, kwargs)
    if not given:
        return write_and_load(*args, **kwargs)
    with _exclusive(given.get("build_directory") or _default_folder(given["name"])):
        return write_and_load(*args, **kwargs)


def _import_backend(execute: Callable[[], None], backend: ModuleType) -> None:
    """nerfacc looks for nvcc only on ``PATH``, although torch builds with the one in ``CUDA_HOME``."""
    nvcc, folders = toolchain.find_nvcc(), os.get_exec_path()
    if nvcc and not shutil.which("nvcc"):
        folders.append(os.path.dirname(nvcc))
    with environment({"PATH": os.pathsep.join(folders)}):
        _build_exclusively(BACKENDS[backend.__name__], execute)


def _patch_builder(builder: ModuleType) -> None:
    for name in [name for name in vars(builder) if name.startswith("build_and_load_")]:
        wrap(builder, name, functools.partial(_build_exclusively, BUILDERS[builder.__name__]))


def _build_exclusively(extension: str, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        folder = _default_folder(extension)
    except OSError as error:  # no cache can be made, and a prebuilt wheel needs none
        log.ignored(error)
        return build(*args, **kwargs)
    with _exclusive(folder), _within_memory():
        return build(*args, **kwargs)


def _run_ninja(run: Callable[..., None], /, build_directory: str, verbose: bool, *args: Any, **kwargs: Any) -> None:
    folder = getattr(_building, "folder", None)
    if folder is None:  # a setup.py build
        return run(build_directory, verbose, *args, **kwargs)
    with environment({recovery.BUILDER_VARIABLE: lock.this_builder()}), _within_memory(), progress.shown(folder):
        # When verbose, the compiler's words go to the screen, so the failed files are compiled again to get them.
        for to_screen in (True, False) if verbose else (False,):
            try:
                return run(build_directory, to_screen, *args, **kwargs)
            except RuntimeError as error:
                heading, _, output = str(error).partition(": ")
    errors = (line.strip() for line in output.splitlines() if _COMPILER_ERROR.search(line) and " -o " not in line)
    raise BuildError(f"{heading}: {next(errors, 'the compiler failed')}\n\n{output}")


def _take_baton(try_acquire: Callable[..., bool], file_baton: Any, /) -> bool:
    """Try for torch's lock until it is ours.

    An unguarded process can slip in after our check. torch would wait for ever, and then load without building.
    """
    folder = getattr(_building, "folder", None)
    while not (acquired := try_acquire(file_baton)) and folder is not None:
        _wait_and_clear(folder)
    return acquired


def _release_baton(release: Callable[..., None], file_baton: Any) -> None:
    with log.ignoring(FileNotFoundError):  # an unguarded gsplat deletes any lock that it finds
        release(file_baton)


@contextlib.contextmanager
def _retry_builds_again(name: str) -> Iterator[None]:
    """Make torch forget a failed build. Its ``ExtensionVersioner`` counts one as done, so a retry would only import."""
    versions = getattr(_torch().JIT_EXTENSION_VERSIONER, "entries", {})
    before = versions.get(name)
    try:
        yield
    except BaseException:
        versions.pop(name, None)
        versions.update({name: before} if before else {})
        raise


def _within_memory() -> contextlib.AbstractContextManager[None]:
    return environment({} if os.environ.get("MAX_JOBS") else {"MAX_JOBS": str(toolchain.jobs_that_fit())})


def _users_architectures() -> contextlib.AbstractContextManager[None]:
    """Restore the user's ``TORCH_CUDA_ARCH_LIST`` for a build.

    nvdiffrast blanks the list so that torch asks the GPU. In a Dockerfile there is none to ask. torch adds PTX for a
    GPU that it finds, so the same is added here, or the first run would compile again.
    """
    is_needed = _ARCHITECTURES and not os.environ.get(_ARCHITECTURE_VARIABLE) and not _has_gpu()
    with_ptx = _ARCHITECTURES.strip(" ;").removesuffix("+PTX") + "+PTX"
    return environment({_ARCHITECTURE_VARIABLE: with_ptx} if is_needed else {})


def _has_gpu() -> bool:
    return sys.modules["torch"].cuda.device_count() > 0


def _check_toolchain(name: str, given: dict[str, Any]) -> None:
    with_cuda, sources = given.get("with_cuda"), given["sources"]
    lacks, version = toolchain.lacks_for_cpp(), sys.modules["torch"].version
    if with_cuda is not False and any(str(source).endswith(".cu") for source in sources) and not version.hip:
        if (nvcc := toolchain.find_nvcc(_torch().CUDA_HOME)) is None and "PYTORCH_NVCC" not in os.environ:
            lacks.append(toolchain.lack_of_nvcc(version.cuda))
        elif nvcc and (mismatch := toolchain.cuda_mismatch(nvcc, version.cuda)):
            if version.cuda is None:
                lacks.append(mismatch)
            else:  # another CUDA version does not always fail
                say_once(f"the build of {name} will probably fail. {mismatch}")
        is_told = os.environ.get(_ARCHITECTURE_VARIABLE) or "arch" in str(given.get("extra_cuda_cflags"))
        if not (lacks or is_told or _has_gpu()):
            lacks.append(toolchain.Lack("No GPU is visible to build for", f"Set {_ARCHITECTURE_VARIABLE}, as to 8.6"))
    if lacks:
        raise BuildError(f"Cannot build {name}: {' '.join(map(str, lacks))}")


def _default_folder(name: str) -> Path:
    """The extension's build folder, without making it.

    torch would make the folder, which the holder of the lock may just be deleting.
    """
    return Path(upstream.BUILD_DIRECTORY.of(_torch())("", False), name)


def _arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except TypeError as error:
        log.ignored(error)
        return {}


def _torch() -> Any:
    import torch.utils.cpp_extension

    return torch.utils.cpp_extension
