"""The blockwise codec: where blocks lie, how values become codes, and how codes are packed."""
