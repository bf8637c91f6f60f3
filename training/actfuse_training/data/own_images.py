"""A user's folder of images, labelled by its folders, by a CSV file, or not at all."""

import dataclasses
from pathlib import Path

from actfuse_training.config import NO_LABELS
from actfuse_training.data.dataset import DataError, ReadOptions
from actfuse_training.data.files import Scanner
from actfuse_training.data.folders import class_folders
from actfuse_training.data.layout import images_by_split
from actfuse_training.data.listing import Classes, Listing, labelled_listing, listing_source
from actfuse_training.data.source import Source, note
from actfuse_training.data.table_labels import TABLE_SUFFIXES, TableLabels, tables_in


def own_images(
    folders: list[str], scanner: Scanner, img_size: int | None, options: ReadOptions
) -> Source:
    """The images are in the last of `folders`, and a table may be in any of them."""
    root, listing = folders[-1], None
    if options.labels != NO_LABELS:
        try:
            listing = _labelled(folders, scanner, options)
        except DataError as error:
            labels_asked = options.labels or options.label_column or options.class_level
            if labels_asked or not options.takes_unlabelled or not scanner.images(root):
                raise
            note(f"pretraining without labels, so with no k-NN score. Why none were read: {error}")
    if listing is None:
        listing = Listing([], {}).with_unlabelled(_unlisted(root, scanner, {}))
        if not listing.splits["train"]:
            raise DataError(f"{root} has no images to train on")
    if skipped := [path for path in scanner.skipped if not path.lower().endswith(TABLE_SUFFIXES)]:
        note(f"skipped {len(skipped)} file(s) that are not images: {skipped[0]}")
    source = listing_source(Path(root), listing, img_size, options)
    name = Path(folders[0]).name
    return dataclasses.replace(source, name=name, drops_copies=options.data_version > 1)


def _unlisted(root: str, scanner: Scanner, splits: dict[str, Classes]) -> list[str]:
    """The images without a label, apart from those in a validation or test folder."""
    listed = {path for classes in splits.values() for paths in classes.values() for path in paths}
    images = {path: s for path, s in images_by_split(root, scanner).items() if path not in listed}
    if held_out := [path for path, split in images.items() if split != "train"]:
        note(f"skipped {len(held_out):,} unlabelled val or test image(s): {held_out[0]}")
    return [path for path, split in images.items() if split == "train"]


def _labelled(folders: list[str], scanner: Scanner, options: ReadOptions) -> Listing:
    root, by_folder = folders[-1], not (options.labels or options.label_column)
    tables = (
        [] if options.labels or (by_folder and options.fixed_class_level) else tables_in(folders)
    )
    if by_folder and not tables:
        return labelled_listing(Path(root), class_folders(root, scanner, options))
    if options.labels and not Path(options.labels).expanduser().is_file():
        raise DataError(f"--labels {options.labels} is not a file")

    reader = TableLabels(root, images_by_split(root, scanner), options.label_column)
    candidates = (
        [Path(options.labels).expanduser()] if options.labels else reader.candidates(tables)
    )
    if by_folder:
        try:
            splits = class_folders(root, scanner, options)
        except DataError as error:
            if not candidates:
                raise DataError(
                    f"{error}. {tables[0]} does not seem to label these images: as --labels it "
                    "is read, or refused with the reason"
                ) from error
        else:
            if not candidates or len(splits["train"]) > 1:
                reader.require_agreement(candidates, splits)
                return labelled_listing(Path(root), splits)
    if len(candidates) != 1:
        found = f"each of {' and '.join(map(str, candidates))}" if candidates else "no table found"
        raise DataError(f"{found} could hold the labels of {root}: name one with --labels")

    splits = reader.read(candidates[0])
    listing, unlisted = labelled_listing(Path(root), splits), _unlisted(root, scanner, splits)
    if options.takes_unlabelled:
        return listing.with_unlabelled(unlisted)
    if unlisted:
        note(f"skipped {len(unlisted):,} image(s) without a label: {unlisted[0]}")
    return listing
