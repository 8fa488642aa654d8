"""The Python file behind `file.py:function`, and the modules beside it."""

from __future__ import annotations

import ast
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from rmkit.errors import InputError, RunError, clipped, nearest
from rmkit.rewards.user_modules import UserModules


def is_function_spec(spec: str) -> bool:
    """Whether a reward's name points into a Python file, rather than at a model."""
    return ".py:" in spec or spec.endswith(".py")


def describe_error(error: BaseException) -> str:
    """An exception from the user's code, with the place that raised it."""
    if isinstance(error, SyntaxError) and str(error.filename).endswith(".py"):  # it names its own place
        return f"{type(error).__name__}: {clipped(str(error))}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {clipped(str(error))} ({place.filename}, line {place.lineno})"


class RewardFile:
    """A file that may import its neighbours, as a script could: at the top, or later when its function is called."""

    def __init__(self, spec: str) -> None:
        file = spec
        self.function_name = ""
        if ".py:" in spec:
            file, _, self.function_name = spec.rpartition(":")
        self.path = Path(file).expanduser().resolve()
        if not self.path.is_file():
            raise InputError(f"There is no file {file} for the reward {spec}.")

    @cached_property
    def _root(self) -> Path:
        """The folder that it is imported from: its own, or the one above its package if it imports from that."""
        folder = self.path.parent
        package = folder
        while (package.parent / "__init__.py").is_file() and package.parent != package:
            package = package.parent
        is_in_package = (folder / "__init__.py").is_file()
        roots = [package.parent] if self.path.stem == "__init__" else [folder]
        for node in ast.walk(_parse(self.path) or ast.Module([], [])):
            if isinstance(node, ast.ImportFrom) and node.level:
                roots += [*self.path.parents[node.level : node.level + 1], package.parent if is_in_package else folder]
            elif is_in_package and package.name in _imported_packages(node):
                roots.append(package.parent)
        return min(roots, key=lambda root: len(root.parts))

    @cached_property
    def _modules(self) -> UserModules:
        return UserModules.of(self._root)

    def neighbours_importable(self) -> AbstractContextManager[None]:
        """Call its function inside this block."""
        return self._modules.importable()

    def import_function(self) -> Callable[..., Any]:
        """Import the file, unless this command has already, and return the function that the spec names."""
        needed = [file for root in dict.fromkeys([self.path.parent, self._root]) for file, _ in self._walk(root)]
        try:
            module = self._modules.load(self.path, needed)
        except SystemExit as error:
            raise RunError(
                f"{self.path} exited while it was imported: {describe_error(error)}. "
                'Move its script code under `if __name__ == "__main__":`.'
            ) from error
        except Exception as error:
            raise InputError(f"{self.path} cannot be imported: {describe_error(error)}") from error

        function = getattr(module, self.function_name, None)
        if not callable(function):
            public = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
            raise InputError(
                f"{self.path} has no function {self.function_name!r}.{nearest(self.function_name, public)} "
                f"Name one as {self.path.name}:FUNCTION."
            )
        return function

    def sources(self) -> list[str]:
        """The code of this file and of each neighbour that it imports, directly or not. Nothing is run."""
        # Without comments and layout.
        return [ast.unparse(tree) if tree else file.read_bytes().hex() for file, tree in self._walk(self.path.parent)]

    def _walk(self, root: Path) -> Iterator[tuple[Path, ast.Module | None]]:
        """This file, and those under `root` that it imports, directly or not."""
        files = [self.path]
        for file in files:  # grows as imports are found
            tree = _parse(file)
            yield file, tree
            for imported in _imported_files(root, file, tree) if tree else ():
                if imported not in files:
                    files.append(imported)


def _parse(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it reports this
        return None


def _imported_packages(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    return [(node.module or "").partition(".")[0]] if isinstance(node, ast.ImportFrom) else []


def _imported_files(root: Path, file: Path, tree: ast.Module) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield from _files_along(folder, f"{node.module or ''}.{alias.name}")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from sorted(root.glob("*.py"))  # it could be any of them


def _files_along(folder: Path, dotted_name: str) -> Iterator[Path]:
    """The files under `folder` that importing `a.b.c` would run."""
    for part in dotted_name.strip(".").split("."):
        for file in (folder / f"{part}.py", folder / part / "__init__.py"):
            if file.is_file():
                yield file
        folder = folder / part
