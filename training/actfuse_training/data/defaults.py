"""The image size and the augmentation that a user's own data gets, from its typical side."""

LARGEST_GLYPH = 32  # pixels; MNIST and its relatives have 28 or 32
_LARGEST_ICON = 16


def default_size(side: float, smallest: int) -> int:
    """The nearest power of two up to 64, since every preset's grid of patches divides those."""
    return max(smallest, next((size for size in (8, 16, 32) if side <= 1.5 * size), 64))


def default_style(side: float, *, grey: bool) -> str:
    """Small grey images tend to be characters, which a mirror turns into others. In very small
    images of any kind, a shift or a crop cuts off too much."""
    return "digits" if side <= (LARGEST_GLYPH if grey else _LARGEST_ICON) else "cifar"
