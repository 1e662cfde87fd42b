"""Finds and hashes the user's own source files by following their imports. It runs none of them."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollmq.workers.user_code import file_modules

MAX_FILES = 2000
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class SourceFile(NamedTuple):
    hash: str
    imports: tuple[str, ...]  # also those inside functions. A relative one begins with dots
    tree: ast.Module


class SourceFiles:
    def __init__(self) -> None:
        self.hashes: dict[str, str] = {}  # by a name that is the same in any folder, such as "package/rewards.py"
        self.paths: dict[Path, str] = {}  # the name of each file
        self.libraries: set[str] = set()  # the top-level modules that are not the user's own
        self._binaries: dict[str, Path] = {}
        self._folders: list[Path] = []
        self._modules: set[str] = set()

    def add(self, source: str) -> None:
        """Takes a file or a module that the user has named, which is listed by its file's name alone."""
        if source.endswith(".py") or file_modules.path_of(source):
            path = Path(source).expanduser().resolve() if source.endswith(".py") else file_modules.path_of(source)
            assert path
            self._folders.insert(0, path.parent)
            self._follow(self._add_file(path, path.name, ""))
        elif (found := self._find(source)) and found.stem != "__init__":
            self._follow([*self._add_file(found, found.name, source.rpartition(".")[0]), source])
        else:
            self.add_module(source)

    def add_binary(self, path: Path, name: str) -> None:
        """A file that counts by its bytes. A learner whose workers are elsewhere need not have it."""
        if hashed := _hash_of_bytes(path):
            self._binaries[name], self.hashes[name] = path.absolute(), hashed

    def add_module(self, name: str) -> None:
        if file_modules.path_of(name):
            self.add(name)
        else:
            self._follow([name])

    def imports(self, module: str) -> bool:
        return any(module in read(path).imports for path in self.paths)

    def loaded_modules(self) -> dict[str, Path]:
        """Those of the files that this process has imported."""
        stems = {path.parent.name if path.stem == "__init__" else path.stem for path in self.paths}
        likely = [name for name in list(sys.modules) if name.rpartition(".")[2] in stems or file_modules.path_of(name)]
        paths = {name: Path(getattr(sys.modules[name], "__file__", None) or "").resolve() for name in likely}
        return {name: path for name, path in paths.items() if path in self.paths}

    def edited(self) -> list[str]:
        """The files whose code has changed since they were added."""
        now = {name: path.is_file() and read(path).hash for path, name in self.paths.items()}
        now |= {name: _hash_of_bytes(path) for name, path in self._binaries.items()}
        return [name for name, hashed in now.items() if hashed != self.hashes[name]]

    def _follow(self, modules: list[str]) -> None:
        while modules and len(self.paths) < MAX_FILES:
            if not (name := modules.pop()) or name in self._modules:
                continue
            self._modules.add(name)
            modules.append(parent := name.rpartition(".")[0])
            if path := self._find(name):
                if path.stem == "__init__":
                    modules += self._add_file(path, f"{name.replace('.', '/')}/__init__.py", name)
                else:
                    modules += self._add_file(path, f"{name.replace('.', '/')}.py", parent)

    def _add_file(self, path: Path, name: str, package: str) -> list[str]:
        """Returns the modules that it imports."""
        if path in self.paths or name in self.hashes or not path.is_file():
            return []
        source, imports = read(path), []
        self.paths[path], self.hashes[name] = name, source.hash
        for module in source.imports:
            with contextlib.suppress(ImportError):
                imports.append(importlib.util.resolve_name(module, package))
        return imports

    def _find(self, module: str) -> Path | None:
        """Its file, if that is one of the user's own."""
        top, *rest = module.split(".")
        if top in ("rollmq", "__main__", "__mp_main__") or top in self.libraries:
            return None
        places = _places_in(self._folders, top) or _places_on_path(top) or _places_in([Path.cwd()], top)
        if not (own := [place for place in places if _is_own(place, top)]):
            if top not in sys.stdlib_module_names:
                self.libraries.add(top)
            return None
        for part in rest:
            own = _places_in(own, part)
        files = (place if place.suffix == ".py" else place / "__init__.py" for place in own)
        return next((file.resolve() for file in files if file.is_file()), None)


def _places_in(folders: list[Path], name: str) -> list[Path]:
    """A module's file or folder, in the order in which Python prefers them."""
    for folder in folders:
        if (folder / name / "__init__.py").is_file():
            return [folder / name]
        if (folder / f"{name}.py").is_file():
            return [folder / f"{name}.py"]
    return [folder / name for folder in folders if (folder / name).is_dir() and not _places_on_path(name)]


def _places_on_path(top: str) -> list[Path]:
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]
    return []


def _is_own(place: Path, top: str) -> bool:
    """An installed package counts if it came from a folder, as its code can then change under the same version."""
    if not {"site-packages", "dist-packages"}.isdisjoint(place.parts):
        return _installed_from_folder(top)
    return place.is_absolute() and not place.resolve().is_relative_to(_STANDARD_LIBRARY)


@functools.cache
def _installed_from_folder(top: str) -> bool:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        package = importlib.metadata.distribution(top)
        built_by_conda = "conda" in (package.read_text("INSTALLER") or "")
        return '"dir_info"' in (package.read_text("direct_url.json") or "") and not built_by_conda
    return False


@functools.cache
def library_version(top: str) -> str:
    """Of a top-level module that has been imported. It is empty if there is none."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(top)
    version = getattr(sys.modules[top], "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else ""


def _hash_of_bytes(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return ""


def read(path: Path) -> SourceFile:
    try:
        return _parse(path.read_bytes())
    except OSError:
        return _parse(b"")


@functools.lru_cache(MAX_FILES)
def _parse(text: bytes) -> SourceFile:
    """The hash is of the syntax tree, so line ends, layout and comments do not count."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        tree.body = [statement for statement in tree.body if not _starts_a_run(statement)]
        text = " ".join(_words(tree)).encode(errors="backslashreplace")
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # importing it will say what is wrong
        tree, text = ast.Module([], []), text.replace(b"\r\n", b"\n")
    return SourceFile(hashlib.sha256(text).hexdigest()[:32], tuple(_imports(tree)), tree)


def _starts_a_run(statement: ast.stmt) -> bool:
    """Whether it is an `if __name__ == "__main__":` that uses rollmq. A worker never runs that."""
    return (
        isinstance(statement, ast.If)
        and not statement.orelse
        and ast.unparse(statement.test) == "__name__ == '__main__'"
        and "rollmq" in ast.unparse(statement)
    )


def _words(node: Any) -> Iterator[str]:
    """Unlike `ast.dump`, this leaves out docstrings, and the empty fields that later versions of Python add."""
    if isinstance(node, ast.Constant):
        yield repr(node.value)
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if value:
                yield f"{name}="
                yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _words(item)
    else:
        yield repr(node)


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (module := "." * node.level + (node.module or ""))
            yield from (f"{module}{'.' if node.module else ''}{alias.name}" for alias in node.names)
        elif isinstance(node, ast.keyword) and node.arg == "entry_point" and isinstance(node.value, ast.Constant):
            yield str(node.value.value).partition(":")[0]
