"""One metric's values by step, in 12 bytes a step where a dictionary takes 100."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

from rlslurm.workloads.readback import Row


class Points:
    """Iterating gives each step with its value, in order."""

    def __init__(self, steps: Sequence[int] = ()) -> None:
        self._steps = steps  # All steps of the run, which its metrics share.
        self._positions, self._values = array("I"), array("d")

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(map(self._steps.__getitem__, self._positions), self._values, strict=True)

    def __getitem__(self, index: int) -> tuple[int, float]:
        return self._steps[self._positions[index]], self._values[index]

    def at(self, steps: Iterable[int]) -> Iterator[float | None]:
        """The value at each of these rising steps."""
        points = iter(self)
        point = next(points, None)
        for step in steps:
            while point and point[0] < step:
                point = next(points, None)
            yield point[1] if point and point[0] == step else None

    @classmethod
    def by_key(cls, rows: Iterable[tuple[int, Row]]) -> dict[str, "Points"]:
        """The columns of these rows, whose steps must rise."""
        steps, columns = array("q"), dict[str, Points]()
        for position, (step, row) in enumerate(rows):
            steps.append(step)
            for key, value in row.items():
                if (column := columns.get(key)) is None:
                    column = columns[key] = cls(steps)
                column._positions.append(position)
                column._values.append(value)
        return columns
