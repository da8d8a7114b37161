"""Manifest columns as a feature."""

from typing import override

import numpy as np
import pandas as pd

from affectnet.errors import InputError, ValidationIssue
from affectnet.features.base import Lookup
from affectnet.io.config.arguments import coerce_arguments
from affectnet.io.manifest import Manifest
from affectnet.io.tables.missing_codes import find_feature_codes, read_numeric_column


class Columns(Lookup, stored_name="Columns"):
    """Numeric columns of the manifest, such as another rating. A target is excluded from the inputs of its model.

    Args:
        names: The column names.
    """

    @coerce_arguments
    def __init__(self, names: list[str]) -> None:
        if not names:
            raise InputError(f"Columns.names must list at least one column, got {names!r}.")
        self.names = names

    @override
    def read_values(self, manifest: Manifest, issues: list[ValidationIssue]) -> pd.DataFrame:
        if not manifest.require_columns(self.names, issues):
            return pd.DataFrame(np.nan, index=range(len(manifest.ids)), columns=self.names)
        values = {
            name: read_numeric_column(
                manifest, name, options=manifest.options, issues=issues, find_codes=find_feature_codes
            )
            for name in self.names
        }
        return pd.DataFrame(values)
