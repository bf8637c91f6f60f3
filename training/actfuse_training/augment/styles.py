"""How strongly each kind of image is augmented."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Style:
    """Settings of both phases; the defaults are the paper preset's. A step set to 0 is skipped."""

    flip_p: float = 0.5

    # DINO
    local_views: int = 8
    global_area: tuple[float, float] = (0.7, 1.0)
    local_area: tuple[float, float] = (0.2, 0.5)
    jitter_p: float = 0.8
    jitter: tuple[float, float, float] = (0.4, 0.4, 0.2)  # brightness, contrast, saturation
    hue: float = 0.1
    grey_p: float = 0.2
    blur_p: tuple[float, float, float] = (1.0, 0.1, 0.5)  # first global, second global, local
    solarise_p: float = 0.2  # second global view only

    # Fine-tuning
    padding: int = 4  # pixels, and at most an eighth of the image
    shift_p: float = 1.0
    policy: str | None = "cifar10"  # torchvision's name for an AutoAugment policy
    erase_p: float = 0.25
    mix_p: float = 0.5  # half CutMix, half Mixup

    def lightened(self) -> "Style":
        """The version for small models and short runs: crops, flips and a little jitter."""
        return replace(
            self,
            local_views=2,
            hue=0.0,
            blur_p=(0.0, 0.0, 0.0),
            solarise_p=0.0,
            padding=2,
            policy=None,
            erase_p=0.0,
            mix_p=0.0,
        )


_STYLES = {
    "cifar": Style(),
    "imagenet": Style(global_area=(0.5, 1.0), local_area=(0.2, 0.4), policy="imagenet"),
    # For classes that a mirror would swap, such as the left and the right kidney.
    "unflipped": Style(flip_p=0.0),
    # Digits are centred and fill the frame: a small crop or a frequent shift hides the digit.
    "digits": Style(
        flip_p=0.0,
        global_area=(0.8, 1.0),
        local_area=(0.5, 0.8),
        jitter=(0.2, 0.2, 0.0),
        grey_p=0.0,
        shift_p=0.2,
    ).lightened(),
}
STYLE_NAMES = tuple(_STYLES)


def get_style(name: str, *, light: bool = False) -> Style:
    """The style of that name; `light` is its version for short runs of small models."""
    if name not in _STYLES:
        raise ValueError(f"unknown augmentation style {name!r}: choose from {', '.join(_STYLES)}")
    return _STYLES[name].lightened() if light else _STYLES[name]
