"""Runs at the start of each Python process that has this folder on its ``PYTHONPATH``. See ``rank.early``.

It imports nothing that Python has not imported already, so that a process that is no rank is not slowed.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start(module: str) -> None:
    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    sys.path.append(root)  # the script's own folder is not on the path yet
    try:
        __import__(module, fromlist=["start"]).start()
    except Exception as error:
        print(f"gpuguard: could not start ({error!r}). This process goes on, unguarded.", file=sys.stderr)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(root)]


class _AtFirstImportOfTorch:
    started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and not self.started:
            self.started = True
            _start("lit_gpuguard.frameworks.plain")


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "_GPUGUARD_NEST" in os.environ:
        _start("lit_gpuguard.launchers.nesting")
    if "_GPUGUARD_RUN" in os.environ:
        sys.meta_path.insert(0, _AtFirstImportOfTorch())
    if "_GPUGUARD_FIRST_RANK" in os.environ:
        _start("lit_gpuguard.rank.early")
    _run_the_hidden_sitecustomize()
