"""Scores how familiar a state is, by its nearest centre among the clusters of a log's states."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decisiontool_runtime.arrays import Floats, Ints, Matrix, to_unit_length

_ROWS_PER_BATCH = 4096
_DECIMALS = 4


@dataclass(frozen=True)
class StateClusters:
    centres: Matrix
    """[clusters, D]: unit vectors, in float16."""
    folds: Ints
    """The fold that each centre's states came from."""
    mean: Floats
    """[F]: the mean of each structured column, or empty if the centres are of embeddings."""
    scale: Floats

    @property
    def reads_table(self) -> bool:
        return bool(len(self.mean))

    def familiarity(self, features: Matrix, fold: int | None = None) -> Floats:
        """Return each state's cosine to its nearest centre, from 0 to 1, ignoring `fold`'s centres.

        `features` holds the structured table if `reads_table`, and otherwise the embeddings.
        """
        vectors = project_table(features, self.mean, self.scale) if self.reads_table else features
        centres = self._centres if fold is None else self._centres[self.folds != fold]
        batches = (
            vectors[i : i + _ROWS_PER_BATCH] for i in range(0, len(vectors), _ROWS_PER_BATCH)
        )
        nearest = np.concatenate([(batch @ centres.T).argmax(axis=1) for batch in batches])
        # The batch's size changes a float32 product's last bit, which rounding could magnify.
        cosines: Floats = np.einsum("ij,ij->i", vectors, centres[nearest], dtype=np.float64)
        return cosines.clip(0, 1).round(_DECIMALS)

    @cached_property
    def _centres(self) -> Matrix:
        return self.centres.astype(np.float32)


def project_table(table: Matrix, mean: Floats, scale: Floats) -> Matrix:
    """Map structured rows to unit vectors, so that extreme values point away from ordinary ones."""
    standard = np.nan_to_num((table - mean) / scale)
    # Without a constant coordinate, a row and a thousand times that row would share a direction.
    constant = np.full((len(table), 1), 2 * np.sqrt(len(mean)))
    return to_unit_length(np.hstack([standard, constant]))
