"""A verdict, and the list of them that `diagnose` returns."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

NAMES = (
    *("convergence", "signal", "overfitting", "calibration", "predictive"),
    *("latents", "copying", "realism", "shift", "loo", "k-hat", "divergences"),
)


@dataclass(frozen=True)
class Check:
    """One verdict. `passed` is None if it does not apply; one not `decisive` only informs."""

    name: str
    passed: bool | None
    message: str
    value: float | None = None
    decisive: bool = True

    def __post_init__(self) -> None:
        if self.passed is not None:  # a NumPy boolean would fail `passed is False`
            object.__setattr__(self, "passed", bool(self.passed))

    @property
    def verdict(self) -> str:
        if self.passed is None:
            return "n/a"
        return "pass" if self.passed else "FAIL" if self.decisive else "note"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The checks on one fit. Print it, test `ok`, or look one up: `diagnosis["calibration"]`."""

    checks: Sequence[Check]

    def __post_init__(self) -> None:
        object.__setattr__(self, "checks", tuple(self.checks))

    @property
    def ok(self) -> bool:
        """Whether every decisive check that applies passed, and there is at least one."""
        return {check.passed for check in self.checks if check.decisive} - {None} == {True}

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"No check named {name!r}; there are {[check.name for check in self]}.")

    def __contains__(self, name: object) -> bool:
        return any(name in (check.name, check) for check in self.checks)

    def __iter__(self) -> Iterator[Check]:
        return iter(self.checks)

    @property
    def _summary(self) -> str:
        failed = ", ".join(check.name for check in self if check.verdict == "FAIL")
        return "ok" if self.ok else f"not ok ({failed or 'nothing could be checked'})"

    def __repr__(self) -> str:
        width = max((len(check.name) for check in self), default=0)
        lines = [f"Diagnosis: {self._summary}"]
        for check in self:
            head = f"  {check.verdict:4}  {check.name:{width}}  "
            lines += textwrap.wrap(
                check.message, 100, initial_indent=head, subsequent_indent=" " * len(head)
            ) or [head]
        return "\n".join(lines)


def skipped(name: str, why: str) -> Check:
    """A check that does not apply."""
    return Check(name, None, why)


def completed(checks: Iterable[Check], why: str) -> Diagnosis:
    """Every standard check, those that apply first. Of two with one name, the later stands."""
    by_name = {name: skipped(name, why) for name in NAMES} | {c.name: c for c in checks}
    return Diagnosis(sorted(by_name.values(), key=lambda check: check.passed is None))
