"""`check` and its `Report`."""

import os
from typing import Any

from demoreel.api.dataset import Dataset
from demoreel.tools.check import checking
from demoreel.tools.check.report import CheckResult


class Report:
    """What `check` found in a dataset.

    Attributes:
        findings: Each `Finding`: errors first, then warnings, then notes, with those of one code together.

    Examples:
        >>> report = dr.check("broken.hdf5")
        >>> [finding.episode for finding in report.findings if finding.severity == "error"]
        ['demo_1']
        >>> [episode.id for episode in report.sound()]
        ['demo_0', 'demo_2', 'demo_3']
    """

    def __init__(self, result: CheckResult) -> None:
        self._result = result
        self.findings = result.findings

    def sound(self) -> Dataset:
        """Leave out the episodes that have an error in any field.

        Returns:
            A view of the other episodes.

        Raises:
            DataError: If the dataset is too damaged to open.
        """
        return Dataset(self._result.sound())

    def __repr__(self) -> str:
        return f"<Report {str(self._result.path)!r}: {self._result.tally()}>"


def check(data: Dataset | str | os.PathLike[str], deep: bool = False, **options: Any) -> Report:
    """Find what is broken or suspect in a dataset.

    Args:
        data: A dataset (a split or selection too) or its path. One that is too damaged to open gets findings too.
        deep: Decode every frame and verify checksums. Otherwise no video is decoded, and only a sample of stills.
        **options: With a path, the keywords of `open`.

    Returns:
        The findings, and a way to keep only the episodes that have no error.

    Raises:
        DataError: If the path is no dataset that demoreel reads, or a remote service fails.

    Examples:
        >>> [one.code for one in dr.check("broken.hdf5").findings if one.severity == "error"]
        ['non-finite-action']
    """
    return Report(checking.check(data, deep, **options))
