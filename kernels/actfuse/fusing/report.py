"""What `fuse` did."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entry:
    name: str  # as in `named_modules`; "" is the model itself
    op: str | None = None  # "mlp", or "linear_act" if the second layer stays; None if all stays
    act: str | None = None
    reason: str | None = None  # why all or part of it was left

    def describe(self) -> str:
        parts = [self.op and f"{self.op} with {self.act}", self.reason]
        return "; ".join(part for part in parts if part)


@dataclass
class Report:
    fused: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"MLPs fused: {len(self.fused)}, left: {len(self.left)}"]
        for verb, entries in (("fused", self.fused), ("left", self.left)):
            groups: dict[tuple[str, str], list[str]] = {}
            for entry in entries:
                pattern = re.sub(r"\b\d+\b", "*", entry.name)
                groups.setdefault((pattern, entry.describe()), []).append(entry.name)
            for (pattern, text), names in groups.items():
                label = f"{pattern} ({len(names)})" if len(names) > 3 else ", ".join(names)
                lines.append(f"  {verb} {label or 'the model'}: {text}")
        return "\n".join(lines)
