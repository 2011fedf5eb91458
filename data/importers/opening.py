"""Lets a command that reads datasets take any recording instead."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..dataset.reader import Dataset, is_dataset
from ..system.files import PathLike
from ..system.progress import say
from .recording import some


@contextmanager
def open_frames(source: PathLike, *more: PathLike) -> Iterator[Dataset]:
    """Datasets and recordings as one dataset. A recording is imported into a folder that ends with the block."""
    # A source that is named twice would put the same frames in training and validation.
    paths = list({Path(path).resolve(): Path(path) for path in (source, *more)}.values())
    with ExitStack() as stack:
        folders = [_imported(path, stack) if _is_recording(path) else path for path in paths]
        if len(paths) > 1 and folders != paths:
            # Here a mismatch can still be told by the names that the user gave.
            first = Dataset(folders[0], name=str(paths[0]))
            for path, folder in zip(paths[1:], folders[1:], strict=True):
                first.check_cameras(Dataset(folder).cameras, str(path))
        yield stack.enter_context(closing(Dataset(*folders, name=", ".join(map(str, paths)))))


def _is_recording(path: Path) -> bool:
    """What is missing or empty is left for `Dataset` to explain."""
    return path.is_file() or (any(path.glob("[!.]*")) and not is_dataset(path))


def _imported(source: Path, stack: ExitStack) -> Path:
    from .convert import import_frames

    result = import_frames(source, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="latentpilot-"))))
    if result.interrupted:
        raise KeyboardInterrupt
    if result.skipped:
        say(f"Skipped {result.skipped:,} in {source} that could not be read: {some(result.skipped_files)}")
    return result.dataset
