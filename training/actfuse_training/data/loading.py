"""Finding the reader for a name or a path."""

from pathlib import Path

from actfuse_training.config import NO_LABELS
from actfuse_training.data import cache, cifar, medmnist, tiny_imagenet
from actfuse_training.data.dataset import DataError, Dataset, ReadOptions
from actfuse_training.data.digits import digits
from actfuse_training.data.files import Scanner
from actfuse_training.data.layout import wrappers
from actfuse_training.data.own_images import own_images
from actfuse_training.data.source import Source, note
from actfuse_training.data.table_labels import TABLE_SUFFIXES

DATASET_NAMES = ("digits", *cifar.READERS, tiny_imagenet.NAME, *medmnist.SETS)
IMG_SIZES = range(8, 257, 4)


def load_dataset(
    name_or_path: str | Path, *, img_size: int | None = None, options: ReadOptions | None = None
) -> Dataset:
    """One of `DATASET_NAMES`, an image folder or a `.npz` file, decoded or from the cache.

    `img_size` defaults to 8, 16, 32 or 64, whichever is nearest the images' own.
    A string that is a known name is that set, so write `./cifar10` for a folder of that name.
    Any number of processes may load the same data at once. Raises `DataError` for unusable data.
    """
    if img_size is not None and img_size not in IMG_SIZES:
        raise DataError(
            f"the image size must be a multiple of {IMG_SIZES.step} "
            f"from {IMG_SIZES[0]} to {IMG_SIZES[-1]}, not {img_size}"
        )
    options = options or ReadOptions()
    if isinstance(name_or_path, str) and name_or_path.lower() in DATASET_NAMES:
        if Path(name_or_path).exists():
            note(f"using the built-in {name_or_path}; write ./{name_or_path} for your folder")
        return cache.load(_by_name(name_or_path.lower(), img_size, options))
    return cache.load(_by_path(name_or_path, img_size, options))


def data_location(name_or_path: str) -> str:
    """What finds the same data from any working directory."""
    if name_or_path.lower() in DATASET_NAMES:
        return name_or_path
    path = Path(name_or_path).expanduser().absolute()
    return str(path) if path.exists() else name_or_path


def labels_location(labels: str | None) -> str | None:
    if not labels or labels == NO_LABELS:
        return labels
    return str(Path(labels).expanduser().absolute())


def _refuse_label_options(data: str | Path, options: ReadOptions) -> None:
    if options.labels or options.label_column:
        raise DataError(f"{data} has its own labels: --labels and --label-column are for folders")


def _by_name(name: str, img_size: int | None, options: ReadOptions) -> Source:
    _refuse_label_options(name, options)
    if name in cifar.READERS:
        return cifar.cifar(name, img_size)
    if name in medmnist.SETS:
        return medmnist.medmnist(name, img_size)
    if name == "digits":
        return digits(img_size or options.smallest_size)
    return tiny_imagenet.tiny_imagenet(img_size)


def _by_path(given: str | Path, img_size: int | None, options: ReadOptions) -> Source:
    path = Path(given).expanduser().resolve()
    if not given or not path.exists():
        if kind := medmnist.UNSUPPORTED.get(str(given).lower()):
            raise DataError(
                f"{given} is a {kind} set; only 2-D images with one label are supported"
            )
        raise DataError(
            f"{str(given)!r} is neither an existing path nor one of {', '.join(DATASET_NAMES)}"
        )
    if not path.is_dir():
        # The name as given: a link into a content-addressed store resolves to a bare hash.
        path = Path(given).expanduser().absolute()
        if path.suffix.lower() in TABLE_SUFFIXES:
            raise DataError(f"give {path} as --labels, and the folder of its images as --data")
        if path.suffix.lower() != ".npz":
            raise DataError(f"{path} is neither a folder nor a .npz file; unpack an archive first")
        _refuse_label_options(path, options)
        return medmnist.npz_file(path, img_size, options.smallest_size)
    scanner, folders = Scanner(), []
    for folder in wrappers(str(path), scanner):
        if not options.labels and (source := _published_set(Path(folder), img_size)):
            return source
        folders.append(folder)
    return own_images(folders, scanner, img_size, options)


def _published_set(folder: Path, img_size: int | None) -> Source | None:
    if tiny_imagenet.is_tiny_imagenet(folder):
        return tiny_imagenet.tiny_imagenet_folder(folder, img_size)
    found = cifar.find_cifar(folder)
    return cifar.cifar(found[0], img_size, root=found[1]) if found else None
