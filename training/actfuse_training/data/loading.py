"""Finding the reader for a name or a path."""

from pathlib import Path

from actfuse_training.data import cache, cifar, medmnist, tiny_imagenet
from actfuse_training.data.dataset import DataError, Dataset, ReadOptions
from actfuse_training.data.digits import digits
from actfuse_training.data.folders import image_folder
from actfuse_training.data.source import Source, note

DATASET_NAMES = ("digits", *cifar.READERS, tiny_imagenet.NAME, *medmnist.SETS)
IMG_SIZES = range(8, 129, 4)


def load_dataset(
    name_or_path: str | Path, *, img_size: int | None = None, options: ReadOptions | None = None
) -> Dataset:
    """One of `DATASET_NAMES`, an image folder or a `.npz` file, decoded or from the cache.

    `img_size` defaults to 8 for digits, and otherwise to 32 or 64, whichever is nearer the images'
    own. A string that is a known name is that set, so write `./cifar10` for a folder of that name.
    Any number of processes may load the same data at once. Raises `DataError` for unusable data.
    """
    if img_size is not None and img_size not in IMG_SIZES:
        raise DataError(
            f"the image size must be a multiple of {IMG_SIZES.step} "
            f"from {IMG_SIZES[0]} to {IMG_SIZES[-1]}, not {img_size}"
        )
    if isinstance(name_or_path, str) and name_or_path.lower() in DATASET_NAMES:
        if Path(name_or_path).exists():
            note(f"using the built-in {name_or_path}; write ./{name_or_path} for your folder")
        return cache.load(_by_name(name_or_path.lower(), img_size))
    return cache.load(_by_path(name_or_path, img_size, options or ReadOptions()))


def data_location(name_or_path: str) -> str:
    """What finds the same data from any working directory."""
    if name_or_path.lower() in DATASET_NAMES:
        return name_or_path
    path = Path(name_or_path).expanduser().absolute()
    return str(path) if path.exists() else name_or_path


def _by_name(name: str, img_size: int | None) -> Source:
    if name in cifar.READERS:
        return cifar.cifar(name, img_size)
    if name in medmnist.SETS:
        return medmnist.medmnist(name, img_size)
    return digits(img_size) if name == "digits" else tiny_imagenet.tiny_imagenet(img_size)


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
        if path.suffix.lower() != ".npz":
            raise DataError(f"{path} is neither a folder nor a .npz file; unpack an archive first")
        return medmnist.npz_file(path, img_size)
    if tiny_imagenet.is_tiny_imagenet(path):
        return tiny_imagenet.tiny_imagenet_folder(path, img_size)
    if found := cifar.find_cifar(path):
        return cifar.cifar(found[0], img_size, root=found[1])
    return image_folder(path, img_size, options)
