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
    blur: bool = True
    blur_p: tuple[float, float, float] = (1.0, 0.1, 0.5)  # first global, second global, local
    solarise_p: float = 0.2  # second global view only

    # Fine-tuning
    padding: int = 4  # pixels, and at most an eighth of the image
    shift_p: float = 1.0
    autoaugment: bool = True
    policy: str = "cifar10"  # torchvision's name for an AutoAugment policy
    erase_p: float = 0.25
    cutmix_p: float = 0.25  # of a batch
    mixup_p: float = 0.25

    def __post_init__(self) -> None:
        if self.cutmix_p + self.mixup_p > 1:
            raise ValueError(
                f"cutmix_p ({self.cutmix_p}) and mixup_p ({self.mixup_p}) add up to more than 1"
            )
        if self.local_area[0] > self.local_area[1]:
            raise ValueError(
                "min_local_area ({}) is above max_local_area ({})".format(*self.local_area)
            )

    def steps(self, *, dino: bool) -> list[str]:
        """The names of one phase's steps that are switched on."""
        if dino:
            steps = {"crops": 1, "colour jitter": self.jitter_p, "greyscale": self.grey_p}
            steps |= {"blur": self.blur, "solarise": self.solarise_p}
        else:
            steps = {"shift": self.shift_p * self.padding, "AutoAugment": self.autoaugment}
            steps |= {"erase": self.erase_p, "CutMix": self.cutmix_p, "Mixup": self.mixup_p}
        return [name for name, on in ({"left-right flip": self.flip_p} | steps).items() if on]

    def lightened(self) -> "Style":
        """The version for small models and short runs: crops, flips and a little jitter."""
        return replace(
            self,
            local_views=2,
            hue=0.0,
            blur=False,
            solarise_p=0.0,
            padding=2,
            autoaugment=False,
            erase_p=0.0,
            cutmix_p=0.0,
            mixup_p=0.0,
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
    # DINO cannot do without its crops, so those stay.
    "none": replace(
        Style(flip_p=0.0, jitter_p=0.0, grey_p=0.0, shift_p=0.0).lightened(),
        local_views=Style.local_views,
        padding=Style.padding,
    ),
}
STYLE_NAMES = tuple(_STYLES)


def get_style(name: str, *, light: bool = False) -> Style:
    """The style of that name; `light` is its version for short runs of small models."""
    if name not in _STYLES:
        raise ValueError(f"unknown augmentation style {name!r}: choose from {', '.join(_STYLES)}")
    return _STYLES[name].lightened() if light else _STYLES[name]
